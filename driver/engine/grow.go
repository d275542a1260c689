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

// growStorage makes the volume's storage at least size bytes. For a device it sets the label Growing, which stays until
// the filesystem has grown too.
func (lv *lockedVolume) growStorage(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	grower, ok := lv.backend.(backends.Grower)
	switch {
	case size <= v.Size && ok && v.Labels.Growing:
		return grower.Grow(ctx, v, v.Size) // an earlier Grow may have been killed halfway
	case size <= v.Size:
		return v, nil
	case !ok:
		return v, backends.ErrInvalid.Errorf("the backend %s cannot grow volumes; copy the data to a larger one", lv.pool.Kind.Name)
	case v.Labels.GrowthLimit > 0 && size > v.Labels.GrowthLimit:
		return v, errGrowthLimit(v, v.Labels.GrowthLimit)
	}
	if err := errors.Join(checkInitState(v.Labels), lv.reserveInlineSpace(ctx, v.Labels.Name, size)); err != nil {
		return v, err
	}
	// A Blank volume is not marked: it has no filesystem to grow, and another node may be formatting it and writing its
	// labels.
	mark := func(l *backends.Labels) error {
		l.Growing = l.Growing || l.Setup != backends.Blank
		return nil
	}
	// Set the label before growing. Otherwise a kill could leave a small filesystem on a large device, and no later
	// call would know. A label that is set in vain costs only one needless resize, so it is cleared again only if the
	// growth was certainly refused.
	wasGrowing, isShared := v.Labels.Growing, lv.pool.Kind.Reach != backends.OwnNode
	if lv.pool.Kind.Block {
		if err := lv.updateLabels(ctx, &v, mark); err != nil {
			return v, err
		}
	}
	grown, err := grower.Grow(ctx, v, size)
	if !wasGrowing && !isShared && (errors.Is(err, backends.ErrNoSpace) || errors.Is(err, backends.ErrInvalid)) {
		_ = lv.setLabels(ctx, &v, func(l *backends.Labels) { l.Growing = false })
	}
	if err != nil {
		return v, asErrNoSpace(err)
	}
	if lv.pool.Kind.Block && isShared {
		// Set it again: another node may meanwhile have formatted the volume, or finished an earlier growth and cleared
		// the label.
		err = lv.updateLabels(ctx, &grown, mark)
	}
	return grown, err
}

func errGrowthLimit(v backends.Volume, limit int64) error {
	return backends.ErrInvalid.Errorf("the ext4 of volume %q can safely grow to %s and no further; ask for that or less, or copy its files to a new volume",
		v.Labels.Name, backends.FormatSize(limit))
}

// growthLimit returns the size up to which the filesystem can grow on this node. That depends on whether it can grow
// while mounted, which for ext4 needs CAP_SYS_RESOURCE.
func growthLimit(super host.Superblock) int64 {
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return super.GrowthLimit(err == nil && capabilities[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0)
}

// checkLimit refuses a size that the filesystem could not reach on this node, before any space is allocated for it. It
// checks only the limit of offline growth. The much higher limit that every ext4 has is handled by growFilesystem.
func (w *workMount) checkLimit(size int64) error {
	if w.device == nil || w.volume.Labels.IsBlock() || size <= w.volume.Size {
		return nil
	}
	super, err := host.ReadSuperblock(w.device)
	if limit := growthLimit(super); err == nil && size > limit && limit < super.GrowthLimit(true) {
		return errGrowthLimit(w.volume, limit)
	}
	return err
}

// growForMount grows the volume during a mount, if the request or the labels ask for that. A failed growth is only
// logged, because the pod needs its data more than its new size. It returns an error only if the volume can no longer
// be mounted.
func (w *workMount) growForMount(ctx context.Context, size int64) error {
	size = max(size, w.volume.Labels.Requested)
	if size <= w.volume.Size && !w.volume.Labels.Growing && w.volume.Labels.Requested == 0 {
		return nil
	}
	// Keep half of the time for repairing the filesystem if the resize has to be stopped.
	shortCtx, cancel := withFractionOfTimeLeft(ctx, 2)
	defer cancel()
	failure := w.checkLimit(size)
	if failure != nil {
		size = min(size, growthLimit(w.super))
	}
	if err := w.growTo(shortCtx, size); err != nil {
		failure = err
	}
	if failure != nil {
		log.Printf("%s is mounted without its full growth: %v", w.volume.Labels.Name, failure)
		_ = w.setMark(growthErrorMark, failure.Error()) // only doctor reads it
	}
	return w.ensureMounted(ctx)
}

// ensureMounted mounts the volume at the work mount again if an offline growth has unmounted it. If that growth failed,
// this also repairs the filesystem.
func (w *workMount) ensureMounted(ctx context.Context) error {
	if w.isMounted {
		return nil
	}
	return w.prepareAndMount(ctx, false)
}

// grow mounts the open volume at the work mount, and then calls growTo.
func (w *workMount) grow(ctx context.Context, size int64) error {
	if err := w.checkLimit(size); err != nil {
		return err
	}
	if err := w.prepareAndMount(ctx, false); err != nil {
		return err
	}
	err := w.growTo(ctx, size)
	if err != nil && ctx.Err() == nil {
		err = errors.Join(err, w.ensureMounted(ctx))
	}
	return err
}

// growTo grows the storage if necessary, and then the filesystem to fill it. It returns host.ErrOnlineGrowth if the
// filesystem cannot grow until no pod has it mounted. It may leave the work mount unmounted.
func (w *workMount) growTo(ctx context.Context, size int64) error {
	grown, err := w.growStorage(ctx, w.volume, size)
	if err != nil {
		return err
	}
	if w.volume = grown; w.device != nil && grown.Labels.Growing {
		if err := w.growFilesystem(ctx); err != nil {
			return err
		}
	}
	err = w.setLabels(ctx, func(l *backends.Labels) {
		if l.Requested <= grown.Size {
			l.Requested = 0
		}
	})
	return errors.Join(err, w.clearMarks(growthErrorMark))
}

// growFilesystem grows the filesystem while it is mounted or, if the kernel refuses and nothing else has it mounted,
// offline.
func (w *workMount) growFilesystem(ctx context.Context) error {
	if w.volume.Labels.IsBlock() {
		return w.growDevice(ctx)
	}
	size, err := w.device.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	limit := w.super.GrowthLimit(true)
	if err = host.GrowMounted(ctx, w.device, w.dir); errors.Is(err, host.ErrOnlineGrowth) && !w.mountedElsewhere {
		limit, err = w.super.GrowthLimit(false), w.growOffline(ctx)
	}
	if err != nil {
		return err
	}
	if size > limit {
		err := w.setLabels(ctx, func(l *backends.Labels) { l.GrowthLimit = limit })
		return errors.Join(errGrowthLimit(w.volume, limit), err)
	}
	return w.endGrowth(ctx, size)
}

// endGrowth clears the label Growing, now that the volume's users can use all size bytes of its device.
func (w *workMount) endGrowth(ctx context.Context, size int64) error {
	if err := w.setLabels(ctx, func(l *backends.Labels) { l.Growing, l.GrowthLimit = false, 0 }); err != nil {
		return err
	}
	if w.pool.Kind.Reach == backends.OwnNode || w.volume.Existing != "" {
		return nil
	}
	// Another node may have grown the storage again while the label was still set. If so, the label must stay.
	now, err := w.backend.Lookup(ctx, w.key)
	if err != nil || now.Size <= size {
		return err
	}
	return w.setLabels(ctx, func(l *backends.Labels) { l.Growing = true })
}

// growOffline unmounts the work mount and runs resize2fs. The label Resizing is set meanwhile, so that finishResize can
// repair the filesystem after a kill.
func (w *workMount) growOffline(ctx context.Context) error {
	if err := host.Unmount(w.dir); err != nil {
		return err
	}
	w.isMounted = false
	// A container that started meanwhile may have inherited a copy of the work mount, which keeps the device busy.
	if busy, err := host.IsDeviceBusy(w.device.Name()); err != nil {
		return err
	} else if busy {
		return host.ErrOnlineGrowth
	}
	err := host.ResizeExt4(ctx, w.device, func(super host.Superblock) error {
		return w.setLabels(ctx, func(l *backends.Labels) { l.Resizing = super.LastMount })
	})
	if err != nil {
		return err
	}
	return w.setLabels(ctx, func(l *backends.Labels) { l.Resizing = 0 })
}

// finishResize repairs the filesystem if resize2fs was interrupted and the filesystem has not been mounted since.
func (w *workMount) finishResize(ctx context.Context) error {
	switch w.volume.Labels.Resizing {
	case 0:
		return nil
	case w.super.LastMount:
		if err := w.repair(func() error { return host.RepairResize(ctx, w.device) }); err != nil {
			return err
		}
	}
	if err := w.setLabels(ctx, func(l *backends.Labels) { l.Resizing = 0 }); err != nil {
		log.Printf("%s keeps a stale label: %v", w.key, err)
	}
	return nil
}
