package image

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

// Clone makes a reflink of the source's image if the pool's filesystem can, and otherwise copies every block that has
// been written. It does not ask the volume's own filesystem which blocks are in use, because a damaged one would be
// wrong.
func (b backend) Clone(ctx context.Context, from backends.CloneSource, s backends.Spec) (backends.Volume, error) {
	if err := b.checkUndoNameFree(ctx, s); err != nil {
		return backends.Volume{}, err
	}
	return b.Add(ctx, s, func(dir string, e *catalog.Entry) error { return b.copyTo(ctx, dir, from, s, e) })
}

// copyTo copies the source's image into the draft directory dir, and completes the draft's entry.
func (b backend) copyTo(ctx context.Context, dir string, from backends.CloneSource, s backends.Spec, e *catalog.Entry) error {
	original, entry, err := b.openIntact(from.Key, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer original.Close()
	e.Labels, e.Size, e.SectorSize = s.Labels, backends.RoundUp(max(s.Size, entry.Size), backends.MiB), entry.SectorSize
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
	c := cloner{backend: b, from: from, spec: s, size: e.Size, length: entry.Size, original: original, image: image}
	// A trial on the first blocks tells whether the pool's filesystem has reflinks.
	trial := unix.FileCloneRange{Src_fd: int64(original.Fd()), Src_length: uint64(backends.MiB)}
	if unix.IoctlFileCloneRange(int(image.Fd()), &trial) == nil {
		// The pool's filesystem blocks writes to a file during a reflink. So the copy is of one instant even if the
		// volume was written.
		if err = from.Hold(func() error { return c.reflink(ctx) }); errors.Is(err, backends.ErrWritten) {
			err = nil
		}
	} else {
		err = c.copy(ctx)
	}
	if err != nil {
		return err
	}
	host.Checkpoint("captured")
	// If the source was truncated during the copy, the lost part would have been copied as a hole.
	if info, err := original.Stat(); err != nil {
		return err
	} else if info.Size() < entry.Size {
		return backends.ErrConflict.Errorf("%s was cut short while it was being copied", original.Name())
	}
	return image.Sync()
}

// cloner holds the state of one copy of an image.
type cloner struct {
	backend
	from            backends.CloneSource
	spec            backends.Spec
	original, image *os.File

	// size is that of the clone, and length that of the source's image.
	size, length int64
}

// isReserved reports whether the clone's whole size must be allocated. A snapshot is never written, so it needs only
// the blocks that hold data.
func (c cloner) isReserved() bool { return !c.thin && !c.spec.Snapshot }

// reflink makes the clone share the source's blocks. The space that this commits the pool to is known only afterwards,
// so allocate checks it then.
func (c cloner) reflink(ctx context.Context) error {
	var need int64
	if c.isReserved() {
		need = c.size
	}
	return c.allocate(ctx, need, func() error {
		if err := c.markShared(c.from.Key, c.spec.Key); err != nil {
			return err
		}
		if err := unix.IoctlFileClone(int(c.image.Fd()), int(c.original.Fd())); err != nil {
			return os.NewSyscallError("reflink", err)
		}
		if c.isReserved() {
			if err := c.fill(c.image, c.holesToFill(c.image, c.size)); err != nil {
				return err
			}
		}
		return c.image.Truncate(c.size)
	})
}

// copy copies the image block by block. A volume that has writers takes two passes. They keep running during the
// first, and are frozen only for the second, which reads the image again and writes what has changed.
func (c cloner) copy(ctx context.Context) error {
	if err := c.image.Truncate(c.size); err != nil {
		return err
	}
	blocks := newBlockCopy(c.original, c.image, c.length)
	pass := func(ctx context.Context, watch func(done, total int64) error) error {
		chunks, err := blocks.chunks()
		if err == nil {
			err = c.reserveFor(ctx, chunks)
		}
		if err != nil {
			return err
		}
		return blocks.update(ctx, chunks, watch)
	}
	first := func() error { return pass(ctx, c.watchProgress(ctx)) }
	var err error
	if c.from.HoldLimit == 0 {
		err = c.from.Hold(first)
	} else if err = first(); err == nil {
		host.Checkpoint("copied-once")
		err = c.finishFrozen(ctx, blocks.readTime(), func(ctx context.Context) error { return pass(ctx, func(_, _ int64) error { return nil }) })
	}
	if err != nil || c.isReserved() {
		return err
	}
	for _, zeroes := range without([]backends.Extent{{End: c.size}}, blocks.copied()) {
		_ = fallocate(c.image, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, zeroes) // if this fails, the zeroes only waste space
	}
	return nil
}

// reserveFor allocates the space for the chunks before they are written. It does so even in a thin pool, so that a
// copy honours keepFree.
func (c cloner) reserveFor(ctx context.Context, chunks []backends.Extent) error {
	if c.isReserved() {
		chunks = []backends.Extent{{End: c.size}}
	}
	return c.reserve(ctx, c.image, chunks...)
}

// watchProgress returns a function that reports progress. That fails as soon as it is clear that the copy is useless,
// or will miss the deadline.
func (c cloner) watchProgress(ctx context.Context) func(done, total int64) error {
	const trialShare = 10 // the rate is judged once a tenth of the time has passed
	start := time.Now()
	deadline, hasDeadline := ctx.Deadline()
	return func(done, total int64) error {
		c.from.Progress(done, total)
		if c.from.Check != nil {
			if err := c.from.Check(); err != nil {
				return err
			}
		}
		taken, allowed := time.Since(start), deadline.Sub(start)
		needed := time.Duration(float64(taken) * float64(total) / float64(done))
		if hasDeadline && taken > allowed/trialShare && needed > allowed {
			return backends.ErrInvalid.Errorf("copying %s at this disk's speed would take about %s, which is more than the pool's timeout; raise timeout in pool.yaml, or keep the pool on a filesystem with reflinks",
				backends.FormatSize(total), needed.Round(time.Second))
		}
		return nil
	}
}

// finishFrozen makes the second pass with the volume frozen. It refuses to start a pass that is expected to take too
// long.
func (c cloner) finishFrozen(ctx context.Context, expected time.Duration, pass func(context.Context) error) error {
	allowed := c.from.HoldLimit
	if deadline, ok := ctx.Deadline(); ok {
		allowed = min(allowed, time.Until(deadline))
	}
	if expected > allowed {
		return backends.ErrInvalid.Errorf("the copy would keep the volume's writers waiting for about %s, and the pool's timeout leaves %s for that; stop its pods for the copy, raise timeout in pool.yaml, or keep the pool on a filesystem with reflinks",
			expected.Round(10*time.Millisecond), allowed.Round(10*time.Millisecond))
	}
	return c.from.Hold(func() error {
		frozen, cancel := context.WithTimeout(ctx, c.from.HoldLimit)
		defer cancel()
		return pass(frozen)
	})
}
