package engine

import (
	"context"
	"errors"

	"stowage/backends"
	"stowage/driver/host"
)

// Fill makes a new volume, and has fill write its files in dir. The volume appears,
// whole and on disk, only if fill succeeds. r.Name may be NAMESPACE/NAME, for an
// inline volume. fill has no deadline and no lock, and must leave nothing open in dir.
func (e *Engine) Fill(ctx context.Context, r Request, fill func(ctx context.Context, dir string) error) (v backends.Volume, err error) {
	if err := e.checkFillable(&r); err != nil {
		return v, err
	}
	j := job{e, e.keyOf(r.Name), newJobID()}
	err = j.run(ctx, func() error {
		if err := e.briefly(ctx, j.key, func(ctx context.Context, h *held) (err error) {
			if v, err = j.create(ctx, h, r); err != nil {
				return err
			}
			return j.mount(ctx, h, v, true, false)
		}); err != nil {
			return err
		}
		if err := fill(ctx, j.dir()); err != nil {
			return err
		}
		if err := host.Flush(j.dir()); err != nil {
			return err
		}
		host.Checkpoint("filled")
		return e.briefly(ctx, j.key, func(ctx context.Context, h *held) error {
			return h.updateLabels(ctx, &v, func(l *backends.Labels) error {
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

// checkFillable also gives an inline volume its owner.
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

// create makes the job's unfinished volume.
func (j job) create(ctx context.Context, h *held, r Request) (backends.Volume, error) {
	switch v, err := h.lookup(ctx, r.Name); {
	case err == nil:
		return v, backends.ErrConflict.Errorf("volume %q exists, and is never overwritten; use another name, or remove it first", r.Name)
	case !errors.Is(err, backends.ErrNotFound):
		return v, err
	}
	s := h.spec(r.Name, r)
	s.Labels.Unfinished = j.id
	v, err := h.create(ctx, s)
	if err == nil && v.Labels.Mounted { // as only storage with immutable labels says of a new volume
		return v, backends.ErrInvalid.Errorf("the backend %s cannot change a volume's labels, and so cannot hide one until it is whole; provision and mount a volume, and unpack into it with tar", h.pool.Kind.Name)
	}
	return v, err
}
