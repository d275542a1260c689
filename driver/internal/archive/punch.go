package archive

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// capabilities is the attribute that Linux removes from a file that is written to.
const capabilities = "security.capability"

// matchHoles changes a file's holes to match want, its original data extents. With isFilling it writes zeroes into
// holes that should not be there, and otherwise it punches holes in zeroes. Neither changes the file's contents.
func (u *unpacker) matchHoles(ctx context.Context, f *walkEntry, want []extent, isFilling bool) error {
	have, _, err := dataExtents(f.fd, f.stat.Size)
	wrong, repair := without(have, want), punchZeroes
	if isFilling {
		wrong, repair = without(want, append(have, extent{f.stat.Size, 1<<63 - 1 - f.stat.Size})), fillWithZeroes
	}
	if err != nil || len(wrong) == 0 {
		return err
	}
	fd, err := openat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(f.fd), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	granted, _ := f.attribute(capabilities) // most files have none
	const chunk = 256 * pageSize
	for _, e := range wrong {
		for offset := e.offset; offset < e.end(); offset += chunk {
			err := cmp.Or(ctx.Err(), repair(fd, extent{offset, min(chunk, e.end()-offset)}))
			if errors.Is(err, unix.EOPNOTSUPP) {
				u.note(f.path, "this filesystem cannot make holes, so some of its holes are zeroes")
				return nil
			} else if err != nil {
				return err
			}
		}
	}
	if granted != "" {
		err = f.setAttribute(capabilities, granted)
	}
	return cmp.Or(err, unix.Fchmod(fd, f.stat.Mode&0o7777), f.setModified(f.stat.Mtim))
}

// without returns the parts of a that are not in b. Both must be sorted.
func without(a, b []extent) (rest []extent) {
	for _, e := range a {
		for start := e.offset; start < e.end(); {
			for len(b) > 0 && b[0].end() <= start {
				b = b[1:]
			}
			end, next := e.end(), e.end()
			if len(b) > 0 {
				end, next = min(end, b[0].offset), b[0].end()
			}
			if end > start {
				rest = append(rest, extent{start, end - start})
			}
			start = next
		}
	}
	return rest
}

func fillWithZeroes(fd int, e extent) error { return writeAt(fd, make([]byte, e.length), e.offset) }

// punchZeroes makes a hole of an extent, unless that holds anything but zeroes.
func punchZeroes(fd int, e extent) error {
	data := make([]byte, e.length)
	n, err := retryEINTR(func() (int, error) { return unix.Pread(fd, data, e.offset) })
	if err != nil || bytes.Count(data[:n], []byte{0}) < len(data) {
		return os.NewSyscallError("read", err)
	}
	// Only whole blocks are freed, so round up an extent that ends at the end of the file.
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) == nil && e.end() == stat.Size {
		e.length += -e.end() & (pageSize - 1)
	}
	_, err = retryEINTR(func() (int, error) {
		return 0, unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e.offset, e.length)
	})
	return os.NewSyscallError("fallocate", err)
}
