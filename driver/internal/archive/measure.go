package archive

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// MeasureDir counts the entries and the data of a directory tree.
func MeasureDir(ctx context.Context, dir string) (t Totals, err error) {
	seen := map[fileID]bool{}
	err = walk(ctx, dir, Options{}, func(f *walkEntry) error {
		id := fileID{f.stat.Dev, f.stat.Ino}
		if t.Entries++; f.kind() != unix.S_IFREG || seen[id] {
			return nil
		}
		if f.stat.Nlink > 1 {
			seen[id] = true
		}
		// Use the extents and not st_blocks, which is smaller on a filesystem that compresses.
		extents, _, err := dataExtents(f.fd, f.stat.Size)
		t.Bytes += lengthOf(extents)
		return err
	})
	return t, err
}

// Measure counts the entries in an archive. For the bytes it uses the length of the tar, headers included. If the
// archive is not compressed, it reads only the headers.
func Measure(ctx context.Context, file *io.SectionReader) (t Totals, err error) {
	start := make([]byte, blockSize)
	n, _ := file.ReadAt(start, 0) // the reads below meet any error again
	var r io.Reader = &skipper{file, bufio.NewReaderSize(file, 16<<10)}
	length := file.Size
	if n == 0 || compressionOf(start[:n]) != "" {
		in := newInput(ctx, file, func(int64) {})
		defer in.stop()
		r, length = in, func() int64 { return in.offset }
	}
	for entries := tar.NewReader(r); ctx.Err() == nil; t.Entries++ {
		if _, err := entries.Next(); errors.Is(err, io.EOF) {
			return Totals{t.Entries, length()}, nil
		} else if err != nil {
			return t, damaged(err)
		}
	}
	return t, ctx.Err()
}

// skipper is a buffered reader in which archive/tar can seek forwards.
type skipper struct {
	file *io.SectionReader
	*bufio.Reader
}

func (s *skipper) Seek(distance int64, whence int) (int64, error) {
	if whence != io.SeekCurrent || distance < 0 {
		return 0, errors.ErrUnsupported
	}
	buffered, _ := s.Discard(int(min(distance, int64(s.Buffered())))) // it cannot fail within the buffer
	position, err := s.file.Seek(distance-int64(buffered), io.SeekCurrent)
	return position - int64(s.Buffered()), err
}

// VolumeSize returns a volume size that holds the tree, with about a fifth to spare. hasFixedInodes is for ext4, which
// by default has one inode for every 16 KiB.
func (t Totals) VolumeSize(hasFixedInodes bool) int64 {
	const bytesPerInode, journal = 16 << 10, 64 * backends.MiB
	need := t.Bytes + t.Entries*pageSize
	if hasFixedInodes {
		need = max(need, t.Entries*bytesPerInode)
	}
	return backends.RoundUp(need+need/4+journal, backends.MiB)
}
