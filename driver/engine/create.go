package engine

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"strconv"

	"stowage/backends"
)

// Create makes a volume, or returns the one that is there if it satisfies the request.
func (e *Engine) Create(ctx context.Context, r Request) (v backends.Volume, err error) {
	if r, err = e.forCreate(r); err != nil {
		return v, err
	}
	if _, err := e.mountOptionsOf(r); err != nil {
		return v, err
	}
	if err := e.checkVolumeMode(r, r.Name); err != nil {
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
			err = checkExisting(v, s)
		case !errors.Is(err, backends.ErrNotFound):
		case origin != "":
			if err = cmp.Or(h.checkTakesVolumes(), h.checkNotMeantInline(ctx, r, origin)); err == nil {
				v, err = h.clone(ctx, s, func(_, _ int64) {})
			}
		default:
			v, err = h.create(ctx, s)
		}
		return err
	})
	return v, err
}

func (h *held) spec(fullName string, r Request) backends.Spec {
	labels := backends.Labels{Name: fullName, FSType: r.FSType, Mode: r.Mode, Owner: r.Namespace, Claim: r.Claim, SinglePod: r.SinglePod}
	labels.BytesPerInode, _ = strconv.ParseInt(r.Options[backends.BytesPerInodeOption.Name], 10, 64) // zero if it is not given
	if r.Block {
		labels.FSType, labels.Mode, labels.BytesPerInode = backends.RawBlock, "", 0
	}
	return backends.Spec{Key: h.key, Size: r.Size, Labels: labels, Options: r.Options, ManyNodes: r.ManyNodes, Node: r.Node, Zone: r.Zone, ClaimLabels: r.ClaimLabels, ClaimAnnotations: r.ClaimAnnotations}
}

func (h *held) create(ctx context.Context, s backends.Spec) (v backends.Volume, err error) {
	size := s.Size
	if h.pool.Kind.Block {
		_, size, err = s.Filesystem(1)
	}
	if err := cmp.Or(err, h.checkTakesVolumes()); err != nil {
		return v, err
	}
	if err := h.reserve(ctx, s.Labels.Name, size); err != nil {
		return v, err
	}
	s.Labels.Mode = cmp.Or(s.Labels.Mode, backends.ModeOption.Default)
	if _, ok := h.backend.(backends.Reverter); ok {
		s.Labels.Lineage = rand.Text()
	}
	return h.add(ctx, func() (backends.Volume, error) { return h.backend.Create(ctx, s) })
}

// add is the common part of creating and cloning.
func (h *held) add(ctx context.Context, build func() (backends.Volume, error)) (v backends.Volume, err error) {
	h.refillReserve()
	err = h.untidily(func() (err error) {
		v, err = build()
		return refuseIfFull(err)
	})
	if err == nil {
		h.rememberStorage(ctx)
	}
	return v, err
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
		return h.delete(ctx)
	})
}

// delete does not take storage that is absent, or another's, for storage without the volume.
func (h *held) delete(ctx context.Context) error {
	if err := h.checkStorage(ctx); err != nil {
		return err
	}
	if err := h.backend.Delete(ctx, h.key); err != nil {
		return err
	}
	_, err := h.checkDisk(ctx) // it may have gone meanwhile
	return err
}
