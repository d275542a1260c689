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

// copyPrefix starts the name of a temporary copy. With its dot, no pod can ask for it.
const copyPrefix = "export."

// ReadRequest asks for the files of a volume.
type ReadRequest struct {
	// Name is a volume's full name, or snapshot:NAME.
	Name string

	// Live asks for the volume itself, even where it could be copied.
	Live bool

	// Progress, if set, is for a copy that takes time.
	Progress func(done, total int64)
}

// Files is a volume's content, for as long as the function that was given it runs.
type Files struct {
	// Dir is read-only.
	Dir string

	// Volume is the volume or snapshot that was asked for.
	Volume backends.Volume

	// IsLive is set if Dir is the volume itself, whose pods may be changing it,
	// and not a copy of one instant.
	IsLive bool
}

// Read gives read the files of a volume or a snapshot, from a temporary copy where
// the backend can make one. read has no deadline and no lock, and must leave nothing open in the directory.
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
		files.Dir = j.dir()
		return read(ctx, files)
	})
}

func (j job) mountLive(ctx context.Context, name string) (v backends.Volume, err error) {
	err = j.briefly(ctx, j.key, func(ctx context.Context, h *held) error {
		if v, err = h.lookup(ctx, name); err != nil {
			return err
		}
		return j.mount(ctx, h, v, false, true)
	})
	return v, err
}

// mountCopy returns the source. It has the lock of the copy throughout, for which nobody waits.
func (j job) mountCopy(ctx context.Context, cloner backends.Cloner, r ReadRequest) (source backends.Volume, err error) {
	const attempts = 3
	err = j.change(ctx, j.key, func(ctx context.Context, h *held) (err error) {
		done, err := h.announceLongCall()
		if err != nil {
			return err
		}
		defer done()
		var v backends.Volume
		for attempt := range attempts {
			c := copier{job: j, ReadRequest: r}
			v, err = c.copy(ctx, h, cloner, attempt == 0)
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
		return j.mount(ctx, h, v, true, true)
	})
	return source, err
}

var errSourceUsed = backends.ErrUnavailable.Errorf("the volume kept changing while it was being copied; try again")

// copier clones a volume. Unlike held.clone, it has the source's lock only for the
// moment that the copy stands for, so that pods can start and stop meanwhile.
type copier struct {
	job
	ReadRequest
	source backends.Volume
}

func (c *copier) copy(ctx context.Context, h *held, cloner backends.Cloner, mayWatch bool) (v backends.Volume, err error) {
	isLocal := c.pool.Kind.Reach == backends.OwnNode
	var idle *os.File
	err = c.briefly(ctx, c.keyOf(c.Name), func(ctx context.Context, source *held) error {
		v, err := source.lookup(ctx, c.Name)
		if err == nil && v.Labels.IsBlock() {
			return errNoFiles(c.Name)
		}
		if c.source = v; err == nil && isLocal && (mayWatch || isSnapshot(c.Name)) {
			idle, err = source.watchIfIdle(ctx, c.source)
		}
		return err
	})
	if err != nil {
		return v, err
	}
	from := backends.CloneSource{
		Volume: c.source, HoldLimit: c.freezeLimit(), Progress: c.Progress,
		Hold:   func(capture func() error) error { return c.hold(ctx, capture) },
		Unused: func() ([]backends.Extent, error) { return nil, nil }, // a released backend may call it
	}
	if from.Progress == nil {
		from.Progress = func(_, _ int64) {}
	}
	if idle != nil {
		defer c.endWatch(ctx, idle)
		from.HoldLimit, from.Hold = 0, func(capture func() error) error { return c.unlessUsed(ctx, idle, capture) }
	}
	// As a snapshot, a node-local copy takes only the space of its data. It is written to only to replay a journal, or by a repair.
	labels := backends.Labels{Name: copyPrefix + c.id, Origin: c.Name, Unfinished: c.id}
	spec, err := inherit(backends.Spec{Key: h.key, Labels: labels, Snapshot: isLocal}, c.source, c.pool.Kind.Block)
	if err != nil {
		return v, err
	}
	return h.add(ctx, func() (backends.Volume, error) { return cloner.Clone(ctx, from, spec) })
}

// hold captures under the source's lock, with its writers waiting.
func (c *copier) hold(ctx context.Context, capture func() error) error {
	return c.briefly(ctx, c.source.Key, func(ctx context.Context, source *held) error {
		if err := c.checkSource(ctx); err != nil {
			return err
		}
		return source.withOriginal(ctx, c.source, func(from backends.CloneSource) error {
			return source.unlessRelabelled(ctx, from)(func() error { return refuseIfFull(capture()) })
		})
	})
}

// checkSource fails if the labels that the copy has inherited are out of date.
func (c *copier) checkSource(ctx context.Context) error {
	now, err := c.lookup(ctx, c.Name)
	if err == nil && now != c.source {
		return errSourceUsed
	}
	return err
}

// watchIfIdle returns a mark that the next call on the volume removes, or nil if
// anything has the volume now. An idle volume is copied in one pass, with no lock.
func (h *held) watchIfIdle(ctx context.Context, v backends.Volume) (*os.File, error) {
	if attacher, ok := h.backend.(backends.Attacher); ok {
		if node, err := attacher.AttachedTo(ctx, v); node != "" || err != nil {
			return nil, err
		}
	}
	isIdle := false
	err := h.withOriginal(ctx, v, func(from backends.CloneSource) error {
		isIdle = from.HoldLimit == 0
		return nil
	})
	if err != nil || !isIdle {
		return nil, err
	}
	mark, err := host.OpenNoFollow(h.markPath(idleMark), os.O_RDONLY|os.O_CREATE)
	if err != nil {
		return nil, err
	}
	// The lock keeps gc from taking it for a killed call's.
	if err := unix.Flock(int(mark.Fd()), unix.LOCK_EX); err != nil {
		mark.Close()
		return nil, os.NewSyscallError("flock", err)
	}
	return mark, nil
}

// unlessUsed needs no lock: a call removes the mark before it touches the volume.
func (c *copier) unlessUsed(ctx context.Context, idle *os.File, capture func() error) error {
	if err := capture(); err != nil {
		return err
	}
	host.Checkpoint("copied-idle")
	uses, err := c.uses(c.source.Key) // an older driver, which knows no mark, still writes a record
	if err != nil {
		return err
	}
	if !isSnapshot(c.Name) && (!host.IsCurrent(idle) || len(uses) > 0) {
		return errSourceUsed
	}
	return c.checkSource(ctx)
}

func (c *copier) endWatch(ctx context.Context, idle *os.File) {
	defer idle.Close()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), RollbackTime)
	defer cancel()
	_ = c.locked(ctx, c.source.Key, func(_ context.Context, h *held) error { // the next call or gc tries again
		if !host.IsCurrent(idle) {
			return nil // it may be another copy's by now
		}
		return h.clearMarks(idleMark)
	})
}
