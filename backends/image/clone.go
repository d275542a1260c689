package image

import (
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

// copyChunk is how often a copy reports progress, and looks at the clock.
const copyChunk = 16 * backends.MiB

// Clone shares the original's blocks where the pool's filesystem can, and
// otherwise copies those that are in use.
func (b backend) Clone(ctx context.Context, from backends.Original, s backends.Spec) (backends.Volume, error) {
	entry, err := b.Read(from.Key)
	if err != nil {
		return backends.Volume{}, err
	}
	original, err := host.OpenNoFollow(b.Path(from.Key, imageFile), os.O_RDONLY)
	if err != nil {
		return backends.Volume{}, err
	}
	defer original.Close()
	// After a killed Grow the file may be longer than the entry says.
	info, err := original.Stat()
	if err != nil {
		return backends.Volume{}, err
	}
	size := backends.RoundUp(max(s.Size, info.Size()), backends.MiB)
	return b.Add(ctx, s, func(dir string, e *catalog.Entry) error {
		e.Labels, e.Size, e.SectorSize = s.Labels, size, entry.SectorSize
		image, err := createImage(dir)
		if err != nil {
			return err
		}
		defer image.Close()
		if s.Snapshot {
			if err := image.Chmod(snapshotMode); err != nil {
				return err
			}
		}
		c := copier{backend: b, from: from, original: original, image: image, spec: s}
		if err := from.Hold(func() error { return c.capture(ctx, e.Size) }); err != nil {
			return err
		}
		host.Checkpoint("captured")
		return image.Sync()
	})
}

type copier struct {
	backend
	from            backends.Original
	spec            backends.Spec
	original, image *os.File
}

// capture is all that the original's writers wait for.
func (c copier) capture(ctx context.Context, size int64) error {
	// A trial on the first blocks tells whether the pool's filesystem has reflinks.
	trial := unix.FileCloneRange{Src_fd: int64(c.original.Fd()), Src_length: uint64(backends.MiB)}
	if unix.IoctlFileCloneRange(int(c.image.Fd()), &trial) == nil {
		return c.share(ctx, size)
	}
	written, err := host.WrittenExtents(c.original)
	if err != nil {
		return err
	}
	unused, err := c.from.Unused()
	if err != nil {
		return err
	}
	inUse := without(written, unused)
	err = c.allocate(ctx, c.cost(bytesIn(inUse), size), func() error {
		if err := c.fillHoles(c.image, inUse...); err != nil {
			return err
		}
		return c.complete(size)
	})
	if err != nil {
		return err
	}
	return c.copy(ctx, inUse)
}

// cost is the space that the copy takes. A snapshot is never written, and so needs none to spare.
func (c copier) cost(content, size int64) int64 {
	if c.spec.Snapshot {
		return content
	}
	return size
}

func (c copier) complete(size int64) error {
	if !c.spec.Snapshot {
		if err := c.fillHoles(c.image, backends.Extent{End: size}); err != nil {
			return err
		}
	}
	return c.image.Truncate(size)
}

// share learns what a snapshot costs only by making it, which takes no space yet.
func (c copier) share(ctx context.Context, size int64) error {
	return c.allocate(ctx, c.cost(0, size), func() error {
		if err := c.noteSharers(c.from.Key, c.spec.Key); err != nil {
			return err
		}
		if err := unix.IoctlFileClone(int(c.image.Fd()), int(c.original.Fd())); err != nil {
			return os.NewSyscallError("reflink", err)
		}
		if space, err := c.Space(ctx); err != nil {
			return err
		} else if space.Free == 0 {
			return backends.ErrNoSpace.Errorf("the pool could not hold both the copy and new data in its place; free space in %s, or lower keepFree", c.Dir)
		}
		return c.complete(size)
	})
}

func (c copier) copy(ctx context.Context, extents []backends.Extent) error {
	var done int64
	total, buffer := bytesIn(extents), make([]byte, backends.MiB)
	// Reading ahead would make unwritten blocks look written to the next copy.
	_ = unix.Fadvise(int(c.original.Fd()), 0, 0, unix.FADV_RANDOM)
	for _, e := range extents {
		for at := e.Start; at < e.End; at += copyChunk {
			length := min(copyChunk, e.End-at)
			n, err := io.CopyBuffer(io.NewOffsetWriter(c.image, at), io.NewSectionReader(c.original, at, length), buffer)
			if err = errors.Join(err, ctx.Err()); err != nil {
				return err
			}
			done += n
			c.from.Progress(done, total)
			host.Checkpoint("copying")
		}
	}
	// The loop device does not use the page cache, so nothing else wants these pages.
	_ = unix.Fadvise(int(c.original.Fd()), 0, 0, unix.FADV_DONTNEED)
	return nil
}
