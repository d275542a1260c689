package engine

import (
	"context"
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// copyPrefix starts the name of a temporary copy. Because it has a dot, no pod can name such a copy as its own volume.
const copyPrefix = "export."

// ReadRequest asks for the files of a volume.
type ReadRequest struct {
	// Name is a volume's full name, or snapshot:NAME.
	Name string

	// Live asks to read the volume itself, even if the backend could copy it first.
	Live bool

	// Progress, if set, is called while a slow copy is being made.
	Progress func(done, total int64)
}

// Files is the content of a volume. It is valid only until the function that Read passed it to returns.
type Files struct {
	// Dir is where the files are mounted, read-only.
	Dir string

	// Volume is the volume or snapshot that was asked for.
	Volume backends.Volume

	// IsLive is set if Dir is the volume itself, which its pods may be changing, and not a point-in-time copy.
	IsLive bool
}

// Read calls read with the files of a volume or a snapshot. They come from a temporary copy if the backend can make
// one. read runs with no deadline and without the volume's lock, and must leave nothing open in the directory.
func (e *Engine) Read(ctx context.Context, r ReadRequest, read func(context.Context, Files) error) error {
	snapshot, isOfSnapshot := strings.CutPrefix(r.Name, snapshotPrefix)
	cloner, canCopy := e.backend.(backends.Cloner)
	if isOfSnapshot && r.Live {
		return backends.ErrInvalid.Errorf("a snapshot is never mounted, so it can be read only from a copy; remove --live")
	}
	if isOfSnapshot {
		if err := CheckName(snapshot); err != nil {
			return err
		}
	} else if err := checkFullName(r.Name); err != nil {
		return err
	}
	j, files := job{e, e.keyOf(r.Name), newJobID()}, Files{IsLive: r.Live || !canCopy}
	if !files.IsLive {
		j.key = e.keyOf(copyPrefix + j.id)
	}
	return j.run(ctx, func() (err error) {
		if files.IsLive {
			files.Volume, err = j.mountLive(ctx, r.Name)
		} else {
			files.Volume, err = j.mountCopy(ctx, cloner, r)
		}
		if err != nil {
			return err
		}
		host.Checkpoint("readable")
		files.Dir = j.mountDir()
		return read(ctx, files)
	})
}

func (j job) mountLive(ctx context.Context, name string) (v backends.Volume, err error) {
	err = j.withLockAndTimeout(ctx, j.key, func(ctx context.Context, lv *lockedVolume) error {
		if v, err = lv.lookup(ctx, name); err != nil {
			return err
		}
		return j.mount(ctx, lv, v, false, true)
	})
	return v, err
}

// mountCopy makes the temporary copy, mounts it, and returns the volume that was copied. It holds the copy's lock
// throughout, which blocks nobody, because no other call knows the copy's name.
func (j job) mountCopy(ctx context.Context, cloner backends.Cloner, r ReadRequest) (source backends.Volume, err error) {
	const attempts = 3
	err = j.withLockAndRelease(ctx, j.key, func(ctx context.Context, lv *lockedVolume) (err error) {
		done, err := lv.markLongCall()
		if err != nil {
			return err
		}
		defer done()
		var v backends.Volume
		for attempt := range attempts {
			c := copier{job: j, ReadRequest: r}
			v, err = c.copy(ctx, lv, cloner, attempt == 0)
			if source = c.source; !errors.Is(err, errSourceUsed) {
				break
			}
		}
		if errors.Is(err, backends.ErrNoSpace) || errors.Is(err, backends.ErrInvalid) && source.Key != "" {
			kind, _ := errors.AsType[backends.Failure](err)
			return kind.Errorf("cannot make a temporary copy to read from, which --live would do without: %w", err)
		}
		if err != nil {
			return err
		}
		return j.mount(ctx, lv, v, true, true)
	})
	return source, err
}

var errSourceUsed = backends.ErrUnavailable.Errorf("the volume kept changing while it was being copied; try again")

// copier makes the temporary copy for Read. Unlike lockedVolume.clone, it holds the source's lock only during the final
// capture, so that pods can start and stop while the bulk is copied.
type copier struct {
	job
	ReadRequest
	source backends.Volume
}

func (c *copier) copy(ctx context.Context, lv *lockedVolume, cloner backends.Cloner, mayCopyUnlocked bool) (v backends.Volume, err error) {
	isLocal := c.pool.Kind.Reach == backends.OwnNode
	var idle *os.File
	err = c.withLockAndTimeout(ctx, c.keyOf(c.Name), func(ctx context.Context, source *lockedVolume) error {
		v, err := source.lookup(ctx, c.Name)
		if err == nil && v.Labels.IsBlock() {
			return errNoFiles(c.Name)
		}
		if c.source = v; err == nil && isLocal && (mayCopyUnlocked || isSnapshot(c.Name)) {
			idle, err = source.markIfIdle(ctx, c.source)
		}
		return err
	})
	if err != nil {
		return v, err
	}
	from := backends.CloneSource{
		Volume: c.source, HoldLimit: c.freezeLimit(), Progress: c.Progress,
		Hold:   func(capture func() error) error { return c.captureLocked(ctx, capture) },
		Unused: func() ([]backends.Extent, error) { return nil, nil }, // deprecated, but an older backend may call it
	}
	if from.Progress == nil {
		from.Progress = func(_, _ int64) {}
	}
	if idle != nil {
		defer c.clearIdleMark(ctx, idle)
		from.HoldLimit, from.Hold = 0, func(capture func() error) error { return c.captureIfStillIdle(ctx, idle, capture) }
	}
	// A node-local copy is made as a snapshot, so that it takes only the space of its data. Nothing writes to it but a
	// journal replay or a repair.
	labels := backends.Labels{Name: copyPrefix + c.id, Origin: c.Name, Unfinished: c.id}
	spec, err := cloneSpec(backends.Spec{Key: lv.key, Labels: labels, Snapshot: isLocal}, c.source, c.pool.Kind.Block)
	if err != nil {
		return v, err
	}
	return lv.addVolume(ctx, func() (backends.Volume, error) { return cloner.Clone(ctx, from, spec) })
}

// captureLocked runs capture under the source's lock, with the source frozen if it is mounted.
func (c *copier) captureLocked(ctx context.Context, capture func() error) error {
	return c.withLockAndTimeout(ctx, c.source.Key, func(ctx context.Context, source *lockedVolume) error {
		if err := c.checkSource(ctx); err != nil {
			return err
		}
		return source.withCloneSource(ctx, c.source, func(from backends.CloneSource) error {
			return source.holdAndCheckLabels(ctx, from)(func() error { return asErrNoSpace(capture()) })
		})
	})
}

// checkSource fails if the source's labels or size have changed since the copy took them over.
func (c *copier) checkSource(ctx context.Context) error {
	now, err := c.lookup(ctx, c.Name)
	if err == nil && now != c.source {
		return errSourceUsed
	}
	return err
}

// markIfIdle sets idleMark and returns it open, or returns nil if the volume is in use. The next call on the volume
// removes the mark. So an idle volume can be copied in one pass without its lock, and the copy is valid if the mark is
// still there at the end.
func (lv *lockedVolume) markIfIdle(ctx context.Context, v backends.Volume) (*os.File, error) {
	if attacher, ok := lv.backend.(backends.Attacher); ok {
		if node, err := attacher.AttachedTo(ctx, v); node != "" || err != nil {
			return nil, err
		}
	}
	isIdle := false
	err := lv.withCloneSource(ctx, v, func(from backends.CloneSource) error {
		isIdle = from.HoldLimit == 0
		return nil
	})
	if err != nil || !isIdle {
		return nil, err
	}
	mark, err := host.OpenNoFollow(lv.markPath(idleMark), os.O_RDONLY|os.O_CREATE)
	if err != nil {
		return nil, err
	}
	// Lock the mark, so that gc does not remove it as the leftover of a killed call.
	if err := unix.Flock(int(mark.Fd()), unix.LOCK_EX); err != nil {
		mark.Close()
		return nil, os.NewSyscallError("flock", err)
	}
	return mark, nil
}

// captureIfStillIdle runs capture, and fails if the source was used meanwhile. It needs no lock, because every call
// removes idleMark before it touches the volume.
func (c *copier) captureIfStillIdle(ctx context.Context, idle *os.File, capture func() error) error {
	if err := capture(); err != nil {
		return err
	}
	host.Checkpoint("copied-idle")
	refs, err := c.mountRefs(c.source.Key) // an older driver ignores the mark, but does write a record
	if err != nil {
		return err
	}
	if !isSnapshot(c.Name) && (!host.IsCurrent(idle) || len(refs) > 0) {
		return errSourceUsed
	}
	return c.checkSource(ctx)
}

func (c *copier) clearIdleMark(ctx context.Context, idle *os.File) {
	defer idle.Close()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), RollbackTime)
	defer cancel()
	_ = c.withLock(ctx, c.source.Key, func(_ context.Context, lv *lockedVolume) error { // the next call or gc tries again
		if !host.IsCurrent(idle) {
			return nil // the mark at that path may now belong to another copy
		}
		return lv.clearMarks(idleMark)
	})
}
