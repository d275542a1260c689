package engine

import (
	"context"
	"errors"

	"stowage/backends"
	"stowage/driver/host"
)

// GrowStorage makes a volume at least size bytes, and leaves its filesystem for
// Grow or the next mount. If dir is where the volume is mounted, that settles
// which volume a plain name means.
func (e *Engine) GrowStorage(ctx context.Context, r Request, dir string, size int64) error {
	return e.growing(ctx, r, dir, func(ctx context.Context, h *held, v backends.Volume) error {
		_, err := h.growStorage(ctx, v, size)
		return err
	})
}

// Grow is GrowStorage, and then grows the filesystem. Where the kernel refuses
// that for a mounted volume it returns ErrInUse, and the next mount does it.
func (e *Engine) Grow(ctx context.Context, r Request, dir string, size int64) error {
	if !e.pool.Kind.Block {
		return e.GrowStorage(ctx, r, dir, size)
	}
	return e.growing(ctx, r, dir, func(ctx context.Context, h *held, v backends.Volume) error {
		// A borrowed volume cannot remember that its filesystem is behind.
		v.Labels.Growing = v.Labels.Growing || v.Existing != ""
		if size <= v.Size && !v.Labels.Growing {
			return nil
		}
		err := h.withStaged(ctx, v, false, func(ctx context.Context, s *staged) error { return s.growTo(ctx, size) })
		if errors.Is(err, host.ErrOnlineGrowth) && v.Existing != "" {
			return backends.ErrInUse.Errorf("volume %q has its new storage, but %w; stop its pods, and run expandfs from a shell", v.Labels.Name, err)
		}
		if errors.Is(err, host.ErrOnlineGrowth) {
			return backends.ErrInUse.Errorf("volume %q has its new storage, but %w; restart its pods, and the next mount finishes the growth", v.Labels.Name, err)
		}
		return err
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

func (h *held) growStorage(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	grower, ok := h.backend.(backends.Grower)
	switch {
	case size <= v.Size && ok && v.Labels.Growing:
		return grower.Grow(ctx, v, v.Size) // the last one may have been killed halfway
	case size <= v.Size:
		return v, nil
	case !ok:
		return v, backends.ErrInvalid.Errorf("the backend %s cannot grow volumes; copy the data to a larger one", h.pool.Kind.Name)
	}
	if err := h.reserve(ctx, v.Labels.Name, size); err != nil {
		return v, err
	}
	// The label goes first, or a kill could leave a small filesystem on a large
	// device with nothing to say so. If the growth fails, it costs one resize
	// that has nothing to do, so it is taken back where the refusal is certain.
	before := v.Labels
	if v.Labels.Growing = h.pool.Kind.Block; v.Labels != before {
		if err := h.relabel(ctx, v); err != nil {
			return v, err
		}
	}
	grown, err := grower.Grow(ctx, v, size)
	if v.Labels != before && (errors.Is(err, backends.ErrNoSpace) || errors.Is(err, backends.ErrInvalid)) {
		v.Labels = before
		_ = h.relabel(ctx, v)
	}
	return grown, err
}

// growTo grows the storage if need be, and makes the filesystem fill it. It
// returns host.ErrOnlineGrowth if that must wait until no pod has it mounted.
func (s *staged) growTo(ctx context.Context, size int64) (err error) {
	if s.volume, err = s.growStorage(ctx, s.volume, size); err != nil || !s.volume.Labels.Growing {
		return err
	}
	err = host.GrowMounted(ctx, s.device, s.dir)
	if errors.Is(err, host.ErrOnlineGrowth) {
		err = s.growOffline(ctx, err)
	}
	if err != nil {
		return err
	}
	labels := s.volume.Labels
	labels.Growing = false
	return s.setLabels(ctx, labels)
}

// growOffline returns refusal if other mounts hold the device. Either way the
// volume is staged again.
func (s *staged) growOffline(ctx context.Context, refusal error) error {
	if err := host.Unmount(s.dir); err != nil {
		return err
	}
	busy, err := host.IsDeviceBusy(s.device.Name())
	if err == nil && !busy {
		refusal = nil
		err = s.offline(func() error { return host.GrowUnmounted(ctx, s.device.Name()) })
	}
	if err == nil {
		err = s.mountSource()
	}
	if err != nil {
		return err
	}
	return refusal
}
