package lvm

import (
	"context"
	"errors"
	"time"

	"stowage/backends"
	"stowage/driver/host"
)

// Create makes the filesystem too. Extents that another volume has had are not blank, so the engine would refuse to.
func (b *backend) Create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	return b.add(ctx, s, func(g *group, l *backends.Labels) error {
		fsType, size, err := s.Filesystem(g.extentSize)
		if err != nil {
			return err
		}
		l.FSType = fsType
		device, err := b.newDraft(ctx, g, s, size)
		switch {
		case err != nil:
			return err
		case l.IsBlock():
			l.Setup = backends.Ready
			return b.zeroIfThick(ctx, device, 0, size)
		}
		l.Setup, l.FSID = backends.Formatted, host.NewFilesystemID()
		return host.Format(ctx, host.Disk{Path: device, Size: size, ID: l.FSID, BytesPerInode: l.BytesPerInode}, fsType)
	})
}

// add has build make a draft and complete its labels, and then turns the draft into the volume.
func (b *backend) add(ctx context.Context, s backends.Spec, build func(*group, *backends.Labels) error) (v backends.Volume, err error) {
	g, err := b.readWithoutDrafts(ctx, s.Key)
	if err != nil {
		return v, err
	}
	if v, err = b.volume(g, s.Key); err == nil {
		return v, v.Satisfies(s)
	} else if !errors.Is(err, backends.ErrNotFound) {
		return v, err
	}
	defer b.sweepIfFailed(ctx, s.Key, &err)
	labels := s.Labels
	if err := build(g, &labels); err != nil {
		return v, err
	}
	host.Checkpoint("drafted")
	text, err := host.EncodeLabels(labels)
	if err != nil {
		return v, err
	}
	return b.storeLabels(ctx, s.Key, draftTag, text)
}

// sweepIfFailed gives a failed call's space back at once. If it cannot, a repeat or gc does.
func (b *backend) sweepIfFailed(ctx context.Context, key string, failure *error) {
	const patience = 2 * time.Second
	if *failure == nil {
		return
	}
	if ctx.Err() != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
	}
	_, _ = b.readWithoutDrafts(ctx, key)
}

// newDraft makes an empty logical volume for s, thick or thin as the pool says, and returns its device.
func (b *backend) newDraft(ctx context.Context, g *group, s backends.Spec, size int64) (string, error) {
	if err := b.checkRoom(ctx, g, b.thinPool, size, s.Labels.IsBlock()); err != nil {
		return "", err
	}
	name := namePrefix + s.Key
	if b.thinPool == "" {
		return b.createThick(ctx, name, size, startsAtBoot(s))
	}
	// In a thin pool, new blocks read as zero until they are written.
	return b.createActive(ctx, name, startsAtBoot(s), "--type", "thin", "--virtualsize", sizeArgument(size), "--thinpool", b.thinPool, "--wipesignatures", "n", b.group)
}

// startsAtBoot is false for a raw block volume, so that the node does not act on what a pod has put there, such as a RAID member.
func startsAtBoot(s backends.Spec) bool { return !s.Snapshot && !s.Labels.IsBlock() }

// createThick has lvm wipe the signatures of the extents' last user, before udev can see them.
func (b *backend) createThick(ctx context.Context, name string, size int64, startsAtBoot bool) (string, error) {
	return b.createActive(ctx, name, startsAtBoot, "--type", "linear", "--size", sizeArgument(size), "--zero", "y", "--wipesignatures", "y", b.group)
}

func (b *backend) createActive(ctx context.Context, name string, startsAtBoot bool, args ...string) (string, error) {
	if err := b.create(ctx, name, startsAtBoot, append([]string{"--activate", "y", "--ignoreactivationskip"}, args...)...); err != nil {
		return "", err
	}
	device, isActive := b.findDevice(name)
	if !isActive {
		return "", notDone("activated " + b.path(name))
	}
	return device.path(), nil
}

// create gives the tags in the commit that makes the logical volume, so a killed lvcreate leaves a draft or nothing.
func (b *backend) create(ctx context.Context, name string, startsAtBoot bool, args ...string) error {
	skip := "y"
	if startsAtBoot {
		skip = "n"
	}
	return b.change(ctx, "lvcreate", append([]string{"--yes", "--name", name, "--addtag", poolTag + b.pool, "--addtag", draftTag, "--setactivationskip", skip}, args...)...)
}

func (b *backend) zeroIfThick(ctx context.Context, device string, start, end int64) error {
	if b.thinPool != "" {
		return nil
	}
	return zero(ctx, device, start, end)
}
