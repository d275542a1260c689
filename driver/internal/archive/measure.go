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

// MeasureDir counts a tree.
func MeasureDir(ctx context.Context, dir string) (t Totals, err error) {
	seen := map[fileID]bool{}
	err = walk(ctx, dir, Options{}, func(f *found) error {
		id := fileID{f.stat.Dev, f.stat.Ino}
		if t.Entries++; f.kind() != unix.S_IFREG || seen[id] {
			return nil
		}
		if f.stat.Nlink > 1 {
			seen[id] = true
		}
		// Not by its blocks, which are fewer on a filesystem that compresses.
		extents, _, err := dataExtents(f.fd, f.stat.Size)
		t.Bytes += lengthOf(extents)
		return err
	})
	return t, err
}

// Measure counts the tree in an archive, taking its headers for data too. It
// reads only the headers of one that is not compressed.
func Measure(ctx context.Context, file *io.SectionReader) (t Totals, err error) {
	start := make([]byte, blockSize)
	n, _ := file.ReadAt(start, 0) // an error comes again below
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

// VolumeSize returns a size of volume that holds the tree, with about a fifth to
// spare. hasFixedInodes is for ext4, which gets one for every 16 KiB.
func (t Totals) VolumeSize(hasFixedInodes bool) int64 {
	const bytesPerInode, journal = 16 << 10, 64 * backends.MiB
	need := t.Bytes + t.Entries*pageSize
	if hasFixedInodes {
		need = max(need, t.Entries*bytesPerInode)
	}
	return backends.RoundUp(need+need/4+journal, backends.MiB)
}
