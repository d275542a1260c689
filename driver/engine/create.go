package engine

import (
	"cmp"
	"context"
	"errors"
	"os"

	"stowage/backends"
)

// Create makes a volume, or returns the one that is there if it satisfies the request.
func (e *Engine) Create(ctx context.Context, r Request) (v backends.Volume, err error) {
	if err := r.check(); err != nil {
		return v, err
	}
	if r.Existing != "" {
		return v, backends.ErrInvalid.Errorf("existing storage needs no provisioning; put the option existing in a PersistentVolume")
	}
	if r.ManyNodes && e.pool.Kind.Reach != backends.ManyNodes {
		return v, backends.ErrInvalid.Errorf("a volume of pool %q serves one node at a time, and cannot be ReadWriteMany or ReadOnlyMany; ask for ReadWriteOnce, which pods on that node can share", e.pool.Name)
	}
	origin, err := r.origin()
	if err != nil {
		return v, err
	}
	if r.Size == 0 && origin == "" {
		return v, backends.ErrInvalid.Errorf(`the size is missing; give one, such as "size": "1Gi"`)
	}
	if r.ReadOnly || r.Ephemeral {
		return v, backends.ErrInvalid.Errorf("readOnly and ephemeral are options of a mount, and a new volume would not keep them; remove them here")
	}
	if err := e.releaseOrigin(ctx, origin); err != nil {
		return v, err
	}
	err = e.change(ctx, e.keyOf(r.Name), func(ctx context.Context, h *held) error {
		s := h.spec(r.Name, r)
		s.Labels.Origin = origin
		switch v, err = h.lookup(ctx, r.Name); {
		case err == nil:
			err = v.Satisfies(s)
		case !errors.Is(err, backends.ErrNotFound):
		case origin != "":
			v, err = h.clone(ctx, s, func(_, _ int64) {})
		default:
			v, err = h.create(ctx, s)
		}
		return err
	})
	return v, err
}

func (h *held) spec(fullName string, r Request) backends.Spec {
	labels := backends.Labels{Name: fullName, FSType: r.FSType, Mode: r.Mode, Owner: r.Namespace, Claim: r.Claim}
	return backends.Spec{Key: h.key, Size: r.Size, Labels: labels, Options: r.Options, ManyNodes: r.ManyNodes, Zone: r.Zone, ClaimLabels: r.ClaimLabels}
}

func (h *held) create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	if err := h.reserve(ctx, s.Labels.Name, s.Size); err != nil {
		return backends.Volume{}, err
	}
	s.Labels.Mode = cmp.Or(s.Labels.Mode, backends.ModeOption.Default)
	return h.whileCreating(func() (backends.Volume, error) { return h.backend.Create(ctx, s) })
}

func (h *held) creatingMark() string { return h.path(recordsDir, h.key, ".creating") }

// whileCreating leaves word for the next release. A killed call may never be
// repeated, or its repeat may find the volume made, with only the tidying undone.
func (h *held) whileCreating(create func() (backends.Volume, error)) (backends.Volume, error) {
	if err := os.WriteFile(h.creatingMark(), nil, 0o600); err != nil {
		return backends.Volume{}, err
	}
	v, err := create()
	return v, errors.Join(err, os.Remove(h.creatingMark()))
}

func (h *held) sweepAbandoned(ctx context.Context) error {
	if !exists(h.creatingMark()) {
		return nil
	}
	if err := h.sweep(ctx); err != nil {
		return err
	}
	return os.Remove(h.creatingMark())
}

func (h *held) sweep(ctx context.Context) error {
	if sweeper, ok := h.backend.(backends.Sweeper); ok {
		return sweeper.Sweep(ctx, h.key)
	}
	return nil
}

// Delete removes a volume and its data, unless it is mounted or attached. A
// missing volume is success.
func (e *Engine) Delete(ctx context.Context, fullName string) error {
	if err := checkFullName(fullName); err != nil {
		return err
	}
	if isBorrowed(fullName) {
		return backends.ErrDenied.Errorf("Stowage deletes only what it created; remove %s with the storage's own tools", backends.Quote(fullName))
	}
	return e.change(ctx, e.keyOf(fullName), func(ctx context.Context, h *held) error {
		if err := h.requireUnused(ctx); err != nil {
			return err
		}
		return h.backend.Delete(ctx, h.key)
	})
}
