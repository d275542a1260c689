package engine

import (
	"context"
	"errors"
	"io"
	"log"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// growStorage makes the volume's storage at least size bytes.
func (h *held) growStorage(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	grower, ok := h.backend.(backends.Grower)
	switch {
	case size <= v.Size && ok && v.Labels.Growing:
		return grower.Grow(ctx, v, v.Size) // the last one may have been killed halfway
	case size <= v.Size:
		return v, nil
	case !ok:
		return v, backends.ErrInvalid.Errorf("the backend %s cannot grow volumes; copy the data to a larger one", h.pool.Kind.Name)
	case v.Labels.GrowthLimit > 0 && size > v.Labels.GrowthLimit:
		return v, beyondLimit(v, v.Labels.GrowthLimit)
	}
	if err := errors.Join(checkSetup(v.Labels), h.reserve(ctx, v.Labels.Name, size)); err != nil {
		return v, err
	}
	// A blank volume has no filesystem to grow, and its labels are left to the node that formats it.
	mark := func(l *backends.Labels) error {
		l.Growing = l.Growing || l.Setup != backends.Blank
		return nil
	}
	// The label goes first, or a kill could leave a small filesystem on a large
	// device with nothing to say so. If the growth fails, it costs one resize
	// that has nothing to do, so it is taken back where the refusal is certain.
	wasGrowing, isShared := v.Labels.Growing, h.pool.Kind.Reach != backends.OwnNode
	if h.pool.Kind.Block {
		if err := h.updateLabels(ctx, &v, mark); err != nil {
			return v, err
		}
	}
	grown, err := grower.Grow(ctx, v, size)
	if !wasGrowing && !isShared && (errors.Is(err, backends.ErrNoSpace) || errors.Is(err, backends.ErrInvalid)) {
		_ = h.setLabels(ctx, &v, func(l *backends.Labels) { l.Growing = false })
	}
	if err != nil {
		return v, refuseIfFull(err)
	}
	if h.pool.Kind.Block && isShared {
		// Meanwhile another node may have formatted it, or finished an earlier growth.
		err = h.updateLabels(ctx, &grown, mark)
	}
	return grown, err
}

func beyondLimit(v backends.Volume, limit int64) error {
	return backends.ErrInvalid.Errorf("the ext4 of volume %q can safely grow to %s and no further; ask for that or less, or copy its files to a new volume",
		v.Labels.Name, backends.FormatSize(limit))
}

// growthLimit is how far the filesystem can grow on this node. The kernel grows a mounted ext4 only for a process with this capability.
func growthLimit(super host.Superblock) int64 {
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return super.GrowthLimit(err == nil && capabilities[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0)
}

// checkLimit refuses a size that the filesystem could not fill on this node, before
// any space is taken for it. The far limit that every ext4 has is left to the growth.
func (s *staged) checkLimit(size int64) error {
	if s.device == nil || s.volume.Labels.IsBlock() || size <= s.volume.Size {
		return nil
	}
	super, err := host.ReadSuperblock(s.device)
	if limit := growthLimit(super); err == nil && size > limit && limit < super.GrowthLimit(true) {
		return beyondLimit(s.volume, limit)
	}
	return err
}

// growForMount is growTo for a pod that is waiting, which gets its data whatever
// becomes of the growth. It fails only if the volume is no longer fit to mount.
func (s *staged) growForMount(ctx context.Context, size int64) error {
	size = max(size, s.volume.Labels.Requested)
	if size <= s.volume.Size && !s.volume.Labels.Growing && s.volume.Labels.Requested == 0 {
		return nil
	}
	// The other half is for mending a resize that has to be stopped.
	brief, cancel := withShareOfTime(ctx, 2)
	defer cancel()
	failure := s.checkLimit(size)
	if failure != nil {
		size = min(size, growthLimit(s.super))
	}
	if err := s.growTo(brief, size); err != nil {
		failure = err
	}
	if failure != nil {
		log.Printf("%s is mounted without its full growth: %v", s.volume.Labels.Name, failure)
		_ = s.setMark(growthMark, failure.Error()) // it is only for doctor
	}
	return s.restage(ctx)
}

// restage mounts the volume again after an offline growth, and mends one that failed.
func (s *staged) restage(ctx context.Context) error {
	if s.isMounted {
		return nil
	}
	return s.stage(ctx, false)
}

// grow stages the open volume, and is growTo.
func (s *staged) grow(ctx context.Context, size int64) error {
	if err := s.checkLimit(size); err != nil {
		return err
	}
	if err := s.stage(ctx, false); err != nil {
		return err
	}
	err := s.growTo(ctx, size)
	if err != nil && ctx.Err() == nil {
		err = errors.Join(err, s.restage(ctx))
	}
	return err
}

// growTo grows the storage if need be, and makes the filesystem fill it. It
// returns host.ErrOnlineGrowth if that must wait until no pod has it mounted.
// It may leave the volume unmounted.
func (s *staged) growTo(ctx context.Context, size int64) error {
	grown, err := s.growStorage(ctx, s.volume, size)
	if err != nil {
		return err
	}
	if s.volume = grown; s.device != nil && grown.Labels.Growing {
		if err := s.growFilesystem(ctx); err != nil {
			return err
		}
	}
	err = s.setLabels(ctx, func(l *backends.Labels) {
		if l.Requested <= grown.Size {
			l.Requested = 0
		}
	})
	return errors.Join(err, s.clearMarks(growthMark))
}

func (s *staged) growFilesystem(ctx context.Context) error {
	if s.volume.Labels.IsBlock() {
		return s.growDevice(ctx)
	}
	size, err := s.device.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	limit := s.super.GrowthLimit(true)
	if err = host.GrowMounted(ctx, s.device, s.dir); errors.Is(err, host.ErrOnlineGrowth) && !s.isShared {
		limit, err = s.super.GrowthLimit(false), s.growOffline(ctx)
	}
	if err != nil {
		return err
	}
	if size > limit {
		err := s.setLabels(ctx, func(l *backends.Labels) { l.GrowthLimit = limit })
		return errors.Join(beyondLimit(s.volume, limit), err)
	}
	return s.endGrowth(ctx, size)
}

// endGrowth notes that the volume's users have all of its device, which has this size.
func (s *staged) endGrowth(ctx context.Context, size int64) error {
	if err := s.setLabels(ctx, func(l *backends.Labels) { l.Growing, l.GrowthLimit = false, 0 }); err != nil {
		return err
	}
	if s.pool.Kind.Reach == backends.OwnNode || s.volume.Existing != "" {
		return nil
	}
	// Another node may have grown the storage again, while the label was still set.
	now, err := s.backend.Lookup(ctx, s.key)
	if err != nil || now.Size <= size {
		return err
	}
	return s.setLabels(ctx, func(l *backends.Labels) { l.Growing = true })
}

// growOffline leaves the volume unmounted.
func (s *staged) growOffline(ctx context.Context) error {
	if err := host.Unmount(s.dir); err != nil {
		return err
	}
	s.isMounted = false
	// A container that started meanwhile has a copy of the staging mount.
	if busy, err := host.IsDeviceBusy(s.device.Name()); err != nil {
		return err
	} else if busy {
		return host.ErrOnlineGrowth
	}
	err := host.ResizeExt4(ctx, s.device, func(super host.Superblock) error {
		return s.setLabels(ctx, func(l *backends.Labels) { l.Resizing = super.LastMount })
	})
	if err != nil {
		return err
	}
	return s.setLabels(ctx, func(l *backends.Labels) { l.Resizing = 0 })
}

// finishResize mends the filesystem if resize2fs was cut short, and it has not been mounted since.
func (s *staged) finishResize(ctx context.Context) error {
	switch s.volume.Labels.Resizing {
	case 0:
		return nil
	case s.super.LastMount:
		if err := s.repair(func() error { return host.RepairResize(ctx, s.device) }); err != nil {
			return err
		}
	}
	if err := s.setLabels(ctx, func(l *backends.Labels) { l.Resizing = 0 }); err != nil {
		log.Printf("%s keeps a stale label: %v", s.key, err)
	}
	return nil
}
