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
	if err := e.releaseCloneSource(ctx, origin); err != nil {
		return v, err
	}
	err = e.withLockAndRelease(ctx, e.keyOf(r.Name), func(ctx context.Context, lv *lockedVolume) error {
		s := lv.spec(r.Name, r)
		s.Labels.Origin = origin
		switch v, err = lv.lookup(ctx, r.Name); {
		case err == nil:
			err = checkExisting(v, s)
		case !errors.Is(err, backends.ErrNotFound):
		case origin != "":
			if err = cmp.Or(lv.checkAcceptsNewVolumes(), lv.checkNotMeantInline(ctx, r, origin)); err == nil {
				v, err = lv.clone(ctx, s, func(_, _ int64) {})
			}
		default:
			v, err = lv.create(ctx, s)
		}
		return err
	})
	return v, err
}

// spec translates a request into what the backend needs to create the volume.
func (lv *lockedVolume) spec(fullName string, r Request) backends.Spec {
	labels := backends.Labels{Name: fullName, FSType: r.FSType, Mode: r.Mode, Owner: r.Namespace, Claim: r.Claim, SinglePod: r.SinglePod}
	// This leaves zero, the default, if the option is not given.
	labels.BytesPerInode, _ = strconv.ParseInt(r.Options[backends.BytesPerInodeOption.Name], 10, 64)
	if r.Block {
		labels.FSType, labels.Mode, labels.BytesPerInode = backends.RawBlock, "", 0
	}
	return backends.Spec{Key: lv.key, Size: r.Size, Labels: labels, Options: r.Options, ManyNodes: r.ManyNodes, Node: r.Node, Zone: r.Zone, ClaimLabels: r.ClaimLabels, ClaimAnnotations: r.ClaimAnnotations}
}

// create makes a new, empty volume, after checking that the pool accepts one of this size.
func (lv *lockedVolume) create(ctx context.Context, s backends.Spec) (v backends.Volume, err error) {
	size := s.Size
	if lv.pool.Kind.Block {
		_, size, err = s.Filesystem(1)
	}
	if err := cmp.Or(err, lv.checkAcceptsNewVolumes()); err != nil {
		return v, err
	}
	if err := lv.reserveInlineSpace(ctx, s.Labels.Name, size); err != nil {
		return v, err
	}
	s.Labels.Mode = cmp.Or(s.Labels.Mode, backends.ModeOption.Default)
	if _, ok := lv.backend.(backends.Reverter); ok {
		s.Labels.Lineage = rand.Text()
	}
	return lv.addVolume(ctx, func() (backends.Volume, error) { return lv.backend.Create(ctx, s) })
}

// addVolume runs build, which creates or clones a volume, under the dirty mark. It refills the reserve first, so that
// the new volume cannot take the reserve's space.
func (lv *lockedVolume) addVolume(ctx context.Context, build func() (backends.Volume, error)) (v backends.Volume, err error) {
	lv.refillReserve()
	err = lv.withDirtyMark(func() (err error) {
		v, err = build()
		return asErrNoSpace(err)
	})
	if err == nil {
		lv.recordStorageID(ctx)
	}
	return v, err
}

// Delete removes a volume and its data, unless it is mounted or attached. A
// missing volume is success.
func (e *Engine) Delete(ctx context.Context, fullName string) error {
	if err := checkFullName(fullName); err != nil {
		return err
	}
	if isPreProvisioned(fullName) {
		return backends.ErrDenied.Errorf("Stowage deletes only what it created; remove %s with the storage's own tools", backends.Quote(fullName))
	}
	return e.withLockAndRelease(ctx, e.keyOf(fullName), func(ctx context.Context, lv *lockedVolume) error {
		if err := lv.requireUnused(ctx); err != nil {
			return err
		}
		return lv.delete(ctx)
	})
}

// delete removes the volume. It checks the pool's identity first: on a missing disk or on the wrong storage the volume
// would seem to be gone already, and the call would wrongly succeed.
func (lv *lockedVolume) delete(ctx context.Context) error {
	if err := lv.checkStorageIdentity(ctx); err != nil {
		return err
	}
	if err := lv.backend.Delete(ctx, lv.key); err != nil {
		return err
	}
	_, err := lv.checkDiskIdentity(ctx) // the disk may have been unmounted meanwhile
	return err
}
