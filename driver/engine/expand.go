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

// GrowStorage makes a volume at least size bytes, and leaves its filesystem for
// Grow or the next mount. If dir is where the volume is mounted, that settles
// which volume a plain name means.
func (e *Engine) GrowStorage(ctx context.Context, r Request, dir string, size int64) error {
	return e.fromAnywhere().growing(ctx, r, dir, func(ctx context.Context, h *held, v backends.Volume) error {
		// To open a shared volume could take it from the node that is about to need it.
		isLocal := e.pool.Kind.Reach == backends.OwnNode
		if v.Labels.IsBlock() && (isLocal || h.hasMark(holderMark)) {
			return h.grow(ctx, v, size)
		}
		if e.pool.Kind.Block && isLocal && size > v.Size {
			if err := h.withOpen(ctx, v, func(_ context.Context, s *staged) error { return s.checkLimit(size) }); err != nil {
				return err
			}
		}
		_, err := h.growStorage(ctx, v, size)
		return err
	})
}

// Grow is GrowStorage, and then grows the filesystem. Where the kernel refuses
// that for a mounted volume it returns ErrInUse, and the next mount does it.
//
// The kubelet starts no pod until this has succeeded. So for a pod that is waiting
// at dir it fails only once, and then leaves the growth to later mounts.
func (e *Engine) Grow(ctx context.Context, r Request, dir string, size int64) error {
	return e.growing(ctx, r, dir, func(ctx context.Context, h *held, v backends.Volume) error {
		isPodWaiting := h.isPodWaiting(dir)
		if isPodWaiting && h.readMark(reportedMark) == dir {
			log.Printf("the pod at %s starts without the growth of %s to %s", dir, v.Labels.Name, backends.FormatSize(size))
			if err := h.setLabels(ctx, &v, func(l *backends.Labels) { l.Requested = size }); err != nil {
				log.Printf("that growth will not be tried again: %v", err)
			}
			return nil
		}
		if isPodWaiting {
			_ = h.setMark(reportedMark, dir) // first, in case the growth never returns
		}
		err := h.grow(ctx, v, size)
		if err == nil {
			return h.clearMarks(reportedMark)
		}
		_ = h.setMark(growthMark, err.Error()) // it is only for doctor
		return err
	})
}

func (h *held) grow(ctx context.Context, v backends.Volume, size int64) error {
	// This request replaces any that is outstanding.
	if err := h.setLabels(ctx, &v, func(l *backends.Labels) { l.Requested = min(l.Requested, size) }); err != nil {
		return err
	}
	if !h.pool.Kind.Block {
		_, err := h.growStorage(ctx, v, size)
		return err
	}
	// A borrowed volume cannot remember that its filesystem is behind.
	v.Labels.Growing = v.Labels.Growing || v.Existing != ""
	if size <= v.Size && !v.Labels.Growing {
		return nil
	}
	err := h.withOpen(ctx, v, func(ctx context.Context, s *staged) error { return s.grow(ctx, size) })
	if errors.Is(err, host.ErrOnlineGrowth) && v.Existing != "" {
		return backends.ErrInUse.Errorf("volume %q has its new storage, but %w; stop its pods, and run expandfs from a shell", v.Labels.Name, err)
	}
	if errors.Is(err, host.ErrOnlineGrowth) {
		return backends.ErrInUse.Errorf("volume %q has its new storage, but %w; restart its pods, and the next mount finishes the growth", v.Labels.Name, err)
	}
	return err
}

// isPodWaiting reports whether dir is the mount of a pod that has started no
// container since. The kubelet makes a file in PODS/UID/containers/NAME/ for each start.
func (h *held) isPodWaiting(dir string) bool {
	resolved, err := resolve(dir)
	if err != nil || !isPodVolume(resolved) {
		return false
	}
	mounted, err := os.Stat(h.path(recordsDir, h.key, targetID(resolved)))
	if err != nil {
		return false
	}
	containers := filepath.Join(podDirOf(resolved), "containers")
	entries, _ := os.ReadDir(containers) // there is none before the first start
	return !slices.ContainsFunc(entries, func(container os.DirEntry) bool {
		info, err := container.Info()
		return err == nil && !info.ModTime().Before(mounted.ModTime())
	})
}

func (e *Engine) growing(ctx context.Context, r Request, dir string, op func(context.Context, *held, backends.Volume) error) error {
	if err := CheckName(r.Name); err != nil {
		return err
	}
	fullName, err := e.volumeAt(dir, r.FullName())
	if err != nil {
		return err
	}
	return e.change(ctx, e.keyOf(fullName), func(ctx context.Context, h *held) error {
		v, err := h.lookup(ctx, fullName)
		if err != nil {
			return err
		}
		if v.Existing != "" && r.Block {
			v.Labels.FSType = backends.RawBlock // it has no label to go by
		}
		return op(ctx, h, v)
	})
}

// volumeAt returns the full name of the volume that was mounted at dir as name.
func (e *Engine) volumeAt(dir, name string) (string, error) {
	if dir == "" {
		return name, nil
	}
	dir, err := resolve(dir)
	if err != nil {
		return "", err
	}
	key, err := e.holderOf(targetID(dir))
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
