package archive

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

const (
	filesAhead = 128
	bytesAhead = 128 << 10
)

// readAhead asks the kernel to prefetch the start of several files. If they were read one after another, each small
// file would wait for the disk.
func readAhead(dir int, entries []fs.DirEntry) {
	for _, entry := range entries {
		if !entry.Type().IsRegular() {
			continue
		}
		// The walk meets any error again, and reports it.
		if fd, err := openToRead(dir, entry.Name(), unix.O_NOFOLLOW); err == nil {
			_ = unix.Fadvise(fd, 0, bytesAhead, unix.FADV_WILLNEED)
			unix.Close(fd)
		}
	}
}
