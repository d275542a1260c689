// Package cephfs stores each volume as a subvolume of a Ceph filesystem. Package
// sharedfs keeps the catalogue, the locks and the clients, and this one adds:
//
//	POOL/volumes/KEY/subvolume              a link whose text is KEY.ID, for a volume with files of its own
//	POOL/volumes/KEY/snapshot               a link whose text is SOURCE.ID/KEY, for one that is a Ceph snapshot
//	POOL/subvolumes/KEY.ID/                 has the quota, and is what a client mounts
//	POOL/subvolumes/KEY.ID/KEY/             has the attribute ceph.dir.subvolume, and the snapshots in .snap/
//	POOL/subvolumes/KEY.ID/KEY/data/        is what pods see
//	POOL/subvolumes/KEY.ID/KEY/deleted/     is what remains of that while only the snapshots are needed
//
// The subvolumes are outside the catalogue because Ceph keeps a directory for as long as
// it has snapshots, which may be after its volume has been deleted and made again.
//
// Everything is done through a mount. `ceph fs subvolume` would set the same attributes,
// but it needs ceph-mgr, and rights there that no path restricts.
package cephfs

import (
	"context"
	"errors"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/sharedfs"
)

// sizeUnit is the block size in which both clients report a quota to statfs.
const sizeUnit = 4 * backends.MiB

type backend struct {
	sharedfs.Backend
	fs filesystem
}

var (
	_ backends.Backend        = backend{}
	_ backends.LabelUpdater   = backend{}
	_ backends.Identifier     = backend{}
	_ backends.Grower         = backend{}
	_ backends.Cleaner        = backend{}
	_ backends.PreProvisioned = backend{}
	_ backends.Cloner         = backend{}
	_ backends.NodeChecker    = backend{}
)

func (b backend) Create(ctx context.Context, spec backends.Spec) (backends.Volume, error) {
	return b.add(ctx, spec, func(s sharedfs.Store, draft string, e *catalog.Entry) error {
		v, err := makeSubvolume(s, draft, spec.Key)
		if err != nil {
			return err
		}
		return v.setQuota(e.Size)
	})
}

// add is the common part of Create and Clone. fill completes the volume's directory in the catalogue, before it is published.
func (b backend) add(ctx context.Context, spec backends.Spec, fill func(s sharedfs.Store, draft string, e *catalog.Entry) error) (v backends.Volume, err error) {
	err = b.Changing(ctx, spec.Key, func(s sharedfs.Store) (err error) {
		v, err = s.Add(ctx, spec, func(draft string, e *catalog.Entry) error {
			e.Size = backends.RoundUp(spec.Size, sizeUnit)
			return fill(s, draft, e)
		})
		return err
	})
	return v, err
}

func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	if size <= v.Size {
		return v, nil
	}
	if v.Existing != "" {
		return v, backends.ErrInvalid.Errorf("%s is existing storage, whose quota Stowage leaves alone; raise its attribute ceph.quota.max_bytes yourself", v.Existing)
	}
	err := b.Changing(ctx, v.Key, func(s sharedfs.Store) error {
		// Another node may have grown it further meanwhile.
		now, err := s.Lookup(ctx, v.Key)
		if err != nil {
			return err
		}
		size = max(backends.RoundUp(size, sizeUnit), now.Size)
		files, err := readSubvolume(s, s.Path(v.Key, ""))
		if err == nil {
			err = files.setQuota(size)
		}
		if err != nil {
			return err
		}
		v, err = s.Resize(v, size)
		return err
	})
	return v, err
}

func (b backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	v, err := b.Backend.Borrow(ctx, key, existing)
	if missing, ok := errors.AsType[missingError](err); ok {
		return v, backends.ErrNotFound.Errorf("%w", missing)
	}
	return v, err
}

func (b backend) Close(ctx context.Context, key string) error {
	state, isOpen, _ := b.fs.states.Read(key) // Backend.Close reports a state that cannot be read
	err := b.Backend.Close(ctx, key)
	if isOpen && b.fs.usesFUSE() {
		b.fs.awaitExit(ctx, state.Name)
	}
	return err
}

func (b backend) ExamineNode(context.Context) []backends.Finding {
	if b.fs.usesFUSE() {
		return b.fs.examineFUSE()
	}
	return append(needKernelClient(), b.ExamineClients()...)
}
