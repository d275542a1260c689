package lvm

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// Clone takes a thin snapshot where it can, and otherwise copies every block. A thick
// snapshot could not stand as a clone: it can fill up, and it goes with its origin.
func (b *backend) Clone(ctx context.Context, from backends.CloneSource, s backends.Spec) (backends.Volume, error) {
	return b.add(ctx, s, func(g *group, _ *backends.Labels) error {
		source := g.find(nameOf(from.Volume))
		if source == nil {
			return backends.ErrNotFound.Errorf("volume %q has just been removed", from.Labels.Name)
		}
		size := backends.RoundUp(max(s.Size, source.size), g.extentSize)
		if source.thinPool != "" && source.thinPool == b.thinPool {
			return b.share(ctx, g, from, source, s, size)
		}
		if b.thinPool != "" {
			if err := b.checkRoomForCopy(ctx, g, source.size); err != nil {
				return err
			}
		}
		device, err := b.newDraft(ctx, g, s, size)
		if err != nil {
			return err
		}
		if err := b.copyTo(ctx, device, from, source, s.Key); err != nil || !s.Labels.IsBlock() {
			return err
		}
		return b.zeroIfThick(ctx, device, source.size, size)
	})
}

// share makes the draft as a thin snapshot, which has a claim of its own on the blocks.
func (b *backend) share(ctx context.Context, g *group, from backends.CloneSource, source *logicalVolume, s backends.Spec, size int64) error {
	if err := b.checkRoom(ctx, g, source.thinPool, size, s.Labels.IsBlock()); err != nil {
		return err
	}
	name := namePrefix + s.Key
	err := snapshot(from, func() error {
		return b.create(ctx, name, startsAtBoot(s), "--snapshot", "--permission", "rw", b.path(source.name))
	})
	if err != nil || size == source.size {
		return err
	}
	return b.change(ctx, "lvextend", "--size", sizeArgument(size), b.path(name))
}

// snapshot runs an lvcreate that captures the source. lvm freezes a mounted filesystem
// for that itself, and fails if it is frozen already, so it cannot run inside Hold.
// The first Hold flushes the source, and refuses one that somebody else has frozen.
// The second fails if the source's labels have changed since they were copied.
func snapshot(from backends.CloneSource, lvcreate func() error) error {
	nothing := func() error { return nil }
	if err := hold(from, nothing); err != nil {
		return err
	}
	if err := lvcreate(); err != nil {
		return err
	}
	return hold(from, nothing)
}

// hold is for a capture that no write can spoil. The engine may suspect one all the
// same, since not every kernel counts the writes to a logical volume.
func hold(from backends.CloneSource, capture func() error) error {
	if err := from.Hold(capture); !errors.Is(err, backends.ErrWritten) {
		return err
	}
	return nil
}

// isIdle reports whether nobody has been given the source to write to.
func (b *backend) isIdle(ctx context.Context, from backends.CloneSource, device string) bool {
	if isRaw := from.Check != nil; !isRaw {
		return from.HoldLimit == 0
	}
	isBusy, busyErr := host.IsDeviceBusy(device)
	node, attachedErr := b.AttachedTo(ctx, from.Volume)
	return !isBusy && node == "" && from.Existing == "" && busyErr == nil && attachedErr == nil
}

// copyTo copies an idle source directly, and one that may be written through a thick snapshot that lasts as long as the copy.
func (b *backend) copyTo(ctx context.Context, device string, from backends.CloneSource, source *logicalVolume, key string) error {
	original, err := b.activate(ctx, source.name)
	if err != nil {
		return err
	}
	if b.isIdle(ctx, from, original) {
		return hold(from, func() error { return copyDevice(ctx, device, original, source.size, from.Progress) })
	}
	g, err := b.readGroup(ctx)
	if err != nil {
		return err
	}
	// The snapshot holds what is overwritten during the copy. Writers share the disk with the copy, so they seldom get far.
	room := min(backends.RoundUp(max(source.size/4, 32*backends.MiB), g.extentSize), g.free)
	if room == 0 {
		return backends.ErrNoSpace.Errorf("volume %q is in use, so its copy needs a temporary snapshot too, and volume group %q has no room for that; stop its pods, or free some space", from.Labels.Name, b.group)
	}
	scratch := namePrefix + key + scratchSuffix
	var frozen string
	err = snapshot(from, func() (err error) {
		frozen, err = b.createActive(ctx, scratch, true, "--snapshot", "--size", sizeArgument(room), b.path(source.name))
		return err
	})
	if err != nil {
		return err
	}
	host.Checkpoint("captured")
	if err := copyDevice(ctx, device, frozen, source.size, from.Progress); errors.Is(err, unix.EIO) && b.hasOverflowed(ctx, scratch) {
		return backends.ErrInUse.Errorf("more than %s of volume %q was overwritten while it was being copied, and the volume is unharmed; try again when it is quieter, or stop its pods",
			backends.FormatSize(room), from.Labels.Name)
	} else if err != nil {
		return err
	}
	return b.change(ctx, "lvremove", "--yes", b.path(scratch))
}

// hasOverflowed reports whether the kernel has given up a thick snapshot, after which every read of it fails.
func (b *backend) hasOverflowed(ctx context.Context, name string) bool {
	rows, err := b.report(ctx, "lvs", "--options", "lv_snapshot_invalid", b.path(name))
	return err == nil && len(rows["lv"]) == 1 && rows["lv"][0]["lv_snapshot_invalid"] == "1"
}
