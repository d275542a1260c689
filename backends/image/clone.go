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

// Clone shares the original's blocks where the pool's filesystem can, and
// otherwise copies all that have been written. It does not ask the volume's
// own filesystem which it uses, since a damaged one would be wrong.
func (b backend) Clone(ctx context.Context, from backends.CloneSource, s backends.Spec) (backends.Volume, error) {
	return b.Add(ctx, s, func(dir string, e *catalog.Entry) error { return b.copyTo(ctx, dir, from, s, e) })
}

// copyTo makes the image of a draft, and completes its entry.
func (b backend) copyTo(ctx context.Context, dir string, from backends.CloneSource, s backends.Spec, e *catalog.Entry) error {
	original, entry, err := b.openWhole(from.Key, os.O_RDONLY)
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
		// The pool's filesystem keeps writers out of a file while it is being shared.
		if err = from.Hold(func() error { return c.share(ctx) }); errors.Is(err, backends.ErrWritten) {
			err = nil
		}
	} else {
		err = c.copy(ctx)
	}
	if err != nil {
		return err
	}
	host.Checkpoint("captured")
	// The part of a file that is cut off meanwhile would look like a hole.
	if info, err := original.Stat(); err != nil {
		return err
	} else if info.Size() < entry.Size {
		return backends.ErrConflict.Errorf("%s was cut short while it was being copied", original.Name())
	}
	return image.Sync()
}

type cloner struct {
	backend
	from            backends.CloneSource
	spec            backends.Spec
	original, image *os.File

	// size is the clone's, and length the original's.
	size, length int64
}

// isReserved is false for a snapshot, which is never written, and so needs no space to spare.
func (c cloner) isReserved() bool { return !c.thin && !c.spec.Snapshot }

// share learns what a snapshot costs only by making it, which takes no space yet.
func (c cloner) share(ctx context.Context) error {
	var need int64
	if c.isReserved() {
		need = c.size
	}
	return c.allocate(ctx, need, func() error {
		if err := c.noteSharers(c.from.Key, c.spec.Key); err != nil {
			return err
		}
		if err := unix.IoctlFileClone(int(c.image.Fd()), int(c.original.Fd())); err != nil {
			return os.NewSyscallError("reflink", err)
		}
		if c.isReserved() {
			if err := c.fill(c.image, c.promised(c.image, c.size)); err != nil {
				return err
			}
		}
		return c.image.Truncate(c.size)
	})
}

// copy makes two passes over a volume that has writers. They run on during the
// first, and wait only for the second, which reads it again and writes what has changed.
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
	first := func() error { return pass(ctx, c.paced(ctx)) }
	var err error
	if c.from.HoldLimit == 0 {
		err = c.from.Hold(first)
	} else if err = first(); err == nil {
		host.Checkpoint("copied-once")
		err = c.finishHeld(ctx, blocks.readTime(), func(ctx context.Context) error { return pass(ctx, func(_, _ int64) error { return nil }) })
	}
	if err != nil || c.isReserved() {
		return err
	}
	for _, zeroes := range without([]backends.Extent{{End: c.size}}, blocks.copied()) {
		_ = fallocate(c.image, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, zeroes) // failing that, they only take space
	}
	return nil
}

// reserveFor takes the space before the data is written, even in a thin pool.
func (c cloner) reserveFor(ctx context.Context, chunks []backends.Extent) error {
	if c.isReserved() {
		chunks = []backends.Extent{{End: c.size}}
	}
	return c.reserve(ctx, c.image, chunks...)
}

// paced reports progress, and gives up as soon as it is clear that the copy will fail, or miss the deadline.
func (c cloner) paced(ctx context.Context) func(done, total int64) error {
	const trialShare = 10 // the rate is judged after one part in so many of the time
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

// finishHeld makes the second pass, unless it could not end in time.
func (c cloner) finishHeld(ctx context.Context, expected time.Duration, pass func(context.Context) error) error {
	allowed := c.from.HoldLimit
	if deadline, ok := ctx.Deadline(); ok {
		allowed = min(allowed, time.Until(deadline))
	}
	if expected > allowed {
		return backends.ErrInvalid.Errorf("the copy would keep the volume's writers waiting for about %s, and the pool's timeout leaves %s for that; stop its pods for the copy, raise timeout in pool.yaml, or keep the pool on a filesystem with reflinks",
			expected.Round(10*time.Millisecond), allowed.Round(10*time.Millisecond))
	}
	return c.from.Hold(func() error {
		held, cancel := context.WithTimeout(ctx, c.from.HoldLimit)
		defer cancel()
		return pass(held)
	})
}
