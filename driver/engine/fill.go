package engine

import (
	"context"
	"errors"

	"stowage/backends"
	"stowage/driver/host"
)

// Fill creates a volume, and calls fill to write its files in dir. The volume becomes visible only after fill has
// succeeded and the data is on disk. r.Name may be NAMESPACE/NAME, for an inline volume.
//
// fill runs with no deadline and without the volume's lock. It must leave nothing open in dir.
func (e *Engine) Fill(ctx context.Context, r Request, fill func(ctx context.Context, dir string) error) (v backends.Volume, err error) {
	if err := e.checkFillable(&r); err != nil {
		return v, err
	}
	j := job{e, e.keyOf(r.Name), newJobID()}
	err = j.run(ctx, func() error {
		if err := e.withLockAndTimeout(ctx, j.key, func(ctx context.Context, lv *lockedVolume) (err error) {
			if v, err = j.create(ctx, lv, r); err != nil {
				return err
			}
			return j.mount(ctx, lv, v, true, false)
		}); err != nil {
			return err
		}
		if err := fill(ctx, j.mountDir()); err != nil {
			return err
		}
		if err := host.Flush(j.mountDir()); err != nil {
			return err
		}
		host.Checkpoint("filled")
		return e.withLockAndTimeout(ctx, j.key, func(ctx context.Context, lv *lockedVolume) error {
			return lv.updateLabels(ctx, &v, func(l *backends.Labels) error {
				if l.Unfinished != j.id {
					return backends.ErrConflict.Errorf("another node has replaced volume %q meanwhile", r.Name)
				}
				l.Unfinished, l.Mounted = "", true
				return nil
			})
		})
	})
	return v, err
}

// checkFillable checks a request to Fill. For an inline volume it also sets r.Namespace to the owner.
func (e *Engine) checkFillable(r *Request) (err error) {
	if isInline(r.Name) {
		*r, err = e.asInline(*r)
	} else {
		err = r.check()
	}
	if err != nil {
		return err
	}
	if r.Block {
		return errNoFiles(r.Name)
	}
	if r.Size <= 0 || r.Existing != "" || r.FromSnapshot != "" || r.FromVolume != "" || r.ReadOnly || r.Ephemeral {
		return backends.ErrInvalid.Errorf("a volume that is to be filled needs a size, and cannot be existing storage, a copy, read-only or ephemeral")
	}
	if r.ManyNodes && e.pool.Kind.Reach != backends.ManyNodes {
		return backends.ErrInvalid.Errorf("a volume of pool %q serves one node at a time, and cannot be ReadWriteMany or ReadOnlyMany", e.pool.Name)
	}
	if r.Claim != "" {
		return checkClaim(r.Claim)
	}
	return nil
}

// create makes the job's volume, with the label Unfinished that hides it from other calls.
func (j job) create(ctx context.Context, lv *lockedVolume, r Request) (backends.Volume, error) {
	switch v, err := lv.lookup(ctx, r.Name); {
	case err == nil:
		return v, backends.ErrConflict.Errorf("volume %q exists, and is never overwritten; use another name, or remove it first", r.Name)
	case !errors.Is(err, backends.ErrNotFound):
		return v, err
	}
	s := lv.spec(r.Name, r)
	s.Labels.Unfinished = j.id
	v, err := lv.create(ctx, s)
	if err == nil && v.Labels.Mounted { // only a backend with immutable labels says this of a new volume
		return v, backends.ErrInvalid.Errorf("the backend %s cannot change a volume's labels, and so cannot hide one until it is whole; provision and mount a volume, and unpack into it with tar", lv.pool.Kind.Name)
	}
	return v, err
}
