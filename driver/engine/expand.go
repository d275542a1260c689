package engine

import (
	"context"
	"errors"
	"log"
	"os"
	"path/filepath"
	"slices"

	"stowage/backends"
	"stowage/driver/host"
)

// GrowStorage makes a volume at least size bytes, and leaves its filesystem for Grow or the next mount. dir may be
// empty. If the volume is mounted there, its record tells whether a plain name means an inline or a provisioned volume.
func (e *Engine) GrowStorage(ctx context.Context, r Request, dir string, size int64) error {
	return e.forController().withVolumeToGrow(ctx, r, dir, func(ctx context.Context, lv *lockedVolume, v backends.Volume) error {
		// Open the volume only if it is node-local or in use here. Opening a shared one could lock out a node that is
		// about to mount it.
		isLocal := e.pool.Kind.Reach == backends.OwnNode
		if v.Labels.IsBlock() && (isLocal || lv.hasMark(holderMark)) {
			return lv.grow(ctx, v, size)
		}
		if e.pool.Kind.Block && isLocal && size > v.Size {
			if err := lv.withOpen(ctx, v, func(_ context.Context, w *workMount) error { return w.checkLimit(size) }); err != nil {
				return err
			}
		}
		_, err := lv.growStorage(ctx, v, size)
		return err
	})
}

// Grow grows a volume's storage, as GrowStorage does, and then its filesystem. If the kernel refuses to grow the
// filesystem while it is mounted, Grow returns ErrInUse, and the next mount finishes the growth.
//
// The kubelet does not start a pod until this call has succeeded. So if a pod is waiting at dir, Grow reports a failure
// only once. On the retry it succeeds, and stores the size in the labels for later mounts to try.
func (e *Engine) Grow(ctx context.Context, r Request, dir string, size int64) error {
	return e.withVolumeToGrow(ctx, r, dir, func(ctx context.Context, lv *lockedVolume, v backends.Volume) error {
		isPodWaiting := lv.isPodWaiting(dir)
		if isPodWaiting && lv.readMark(growthReportedMark) == dir {
			log.Printf("the pod at %s starts without the growth of %s to %s", dir, v.Labels.Name, backends.FormatSize(size))
			if err := lv.setLabels(ctx, &v, func(l *backends.Labels) { l.Requested = size }); err != nil {
				log.Printf("that growth will not be tried again: %v", err)
			}
			return nil
		}
		if isPodWaiting {
			_ = lv.setMark(growthReportedMark, dir) // set beforehand, in case the growth hangs
		}
		err := lv.grow(ctx, v, size)
		if err == nil {
			return lv.clearMarks(growthReportedMark)
		}
		_ = lv.setMark(growthErrorMark, err.Error()) // only doctor reads it
		return err
	})
}

// grow grows the storage and, for a device, opens the volume and grows what is on it.
func (lv *lockedVolume) grow(ctx context.Context, v backends.Volume, size int64) error {
	// This request supersedes a larger one that is still outstanding.
	if err := lv.setLabels(ctx, &v, func(l *backends.Labels) { l.Requested = min(l.Requested, size) }); err != nil {
		return err
	}
	if !lv.pool.Kind.Block {
		_, err := lv.growStorage(ctx, v, size)
		return err
	}
	// A pre-provisioned volume has no labels, so always assume that its filesystem may be smaller than its device.
	v.Labels.Growing = v.Labels.Growing || v.Existing != ""
	if size <= v.Size && !v.Labels.Growing {
		return nil
	}
	err := lv.withOpen(ctx, v, func(ctx context.Context, w *workMount) error { return w.grow(ctx, size) })
	if errors.Is(err, host.ErrOnlineGrowth) && v.Existing != "" {
		return backends.ErrInUse.Errorf("volume %q has its new storage, but %w; stop its pods, and run expandfs from a shell", v.Labels.Name, err)
	}
	if errors.Is(err, host.ErrOnlineGrowth) {
		return backends.ErrInUse.Errorf("volume %q has its new storage, but %w; restart its pods, and the next mount finishes the growth", v.Labels.Name, err)
	}
	return err
}

// isPodWaiting reports whether dir is a pod's mount, and the pod has started no container since it was mounted. It can
// tell because the kubelet creates a file in pods/UID/containers/NAME/ each time that it starts one.
func (lv *lockedVolume) isPodWaiting(dir string) bool {
	resolved, err := resolveTarget(dir)
	if err != nil || !isPodVolume(resolved) {
		return false
	}
	mounted, err := os.Stat(lv.path(recordsDir, lv.key, targetID(resolved)))
	if err != nil {
		return false
	}
	containers := filepath.Join(podDirOf(resolved), "containers")
	entries, _ := os.ReadDir(containers) // the directory is missing before the first start
	return !slices.ContainsFunc(entries, func(container os.DirEntry) bool {
		info, err := container.Info()
		return err == nil && !info.ModTime().Before(mounted.ModTime())
	})
}

// withVolumeToGrow finds the volume that a growth request refers to, and runs op on it under its lock.
func (e *Engine) withVolumeToGrow(ctx context.Context, r Request, dir string, op func(context.Context, *lockedVolume, backends.Volume) error) error {
	if err := CheckName(r.Name); err != nil {
		return err
	}
	fullName, err := e.volumeAt(dir, r.FullName())
	if err != nil {
		return err
	}
	return e.withLockAndRelease(ctx, e.keyOf(fullName), func(ctx context.Context, lv *lockedVolume) error {
		v, err := lv.lookup(ctx, fullName)
		if err != nil {
			return err
		}
		if v.Existing != "" && r.Block {
			v.Labels.FSType = backends.RawBlock // a pre-provisioned volume has no label for its mode
		}
		return op(ctx, lv, v)
	})
}

// volumeAt returns the full name of the volume that is mounted at dir under the short name name. If dir is empty or has
// no record, it returns name.
func (e *Engine) volumeAt(dir, name string) (string, error) {
	if dir == "" {
		return name, nil
	}
	dir, err := resolveTarget(dir)
	if err != nil {
		return "", err
	}
	key, err := e.keyAtTarget(targetID(dir))
	if key == "" || key == e.keyOf(name) {
		return name, err
	}
	var r record
	if err := host.ReadDocument(e.path(recordsDir, key, targetID(dir)), &r); err != nil {
		return name, host.IgnoreMissing(err)
	}
	if shortName(r.Volume) != name {
		return "", backends.ErrConflict.Errorf("%s holds volume %q, not %q; give the directory of the volume that is to grow", dir, r.Volume, name)
	}
	return r.Volume, nil
}
