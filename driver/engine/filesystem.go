package engine

import (
	"cmp"
	"context"
	"io"
	"log"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/blockfs"
)

// prepareDevice makes the device ready to be mounted. It formats a new device, verifies the superblock against the
// labels, and runs e2fsck if the filesystem needs it and nothing else has it mounted.
func (w *workMount) prepareDevice(ctx context.Context, readOnly bool) (err error) {
	if w.mountedElsewhere, err = host.IsDeviceBusy(w.device.Name()); err != nil {
		return err
	}
	if setup := w.volume.Labels.Setup; setup == backends.Blank || setup == backends.Formatting {
		if err := w.format(ctx, readOnly); err != nil {
			return err
		}
	}
	if err := w.checkFilesystem(); err != nil {
		return err
	}
	if err := w.finishResize(ctx); err != nil {
		return err
	}
	switch name := w.volume.Labels.Name; {
	case w.mountedElsewhere && !w.super.HasErrors, !w.super.NeedsCheck:
		return nil
	case readOnly:
		log.Printf("%s needs a check, and is mounted read-only as it is", name)
		return nil
	case w.mountedElsewhere:
		return backends.ErrUnavailable.Errorf("the filesystem of volume %q has errors; see dmesg, and stop all of its pods, so that the next mount can check it", name)
	case w.volume.Existing != "":
		return backends.ErrConflict.Errorf("the filesystem of %q needs a check, and Stowage repairs only what it made; attach it and run e2fsck, or mount it read-only", name)
	}
	return w.repair(func() error { return host.CheckExt4(ctx, w.device.Name()) })
}

// repair runs e2fsck, and then reads the superblock to verify that the errors are really gone.
func (w *workMount) repair(e2fsck func() error) error {
	if err := e2fsck(); err != nil {
		return err
	}
	if err := w.checkFilesystem(); err != nil || !w.super.NeedsCheck {
		return err
	}
	return backends.ErrConflict.Errorf("the filesystem of volume %q still has errors, though e2fsck reported success; check the node's copy of it", w.volume.Labels.Name)
}

// checkFilesystem reads the superblock into w.super. It fails unless the filesystem has the type and the UUID that the
// labels give, and fits on the device.
func (w *workMount) checkFilesystem() (err error) {
	if w.super, err = host.ReadSuperblock(w.device); err != nil {
		return err
	}
	l := &w.volume.Labels
	if l.FSType = cmp.Or(l.FSType, w.super.FSType, backends.FSTypeOption.Default); w.super.FSType != l.FSType {
		return backends.ErrConflict.Errorf("volume %q should hold %s, but has %s; it is untouched, and is never reformatted: attach it, copy the device, and repair it with %s",
			l.Name, l.FSType, cmp.Or(w.super.FSType, "no valid superblock"), map[string]string{"ext4": "e2fsck", "xfs": "xfs_repair"}[l.FSType])
	}
	// The UUID catches a device name or a LUN that has been reused for another volume.
	if l.FSID != "" && w.super.ID != l.FSID {
		return backends.ErrConflict.Errorf("%s holds the filesystem %s, but that of volume %q is %s; it is untouched: if the UUID was changed on purpose, change it back",
			w.device.Name(), w.super.ID, l.Name, l.FSID)
	}
	size, err := w.device.Seek(0, io.SeekEnd)
	if err == nil && size < w.super.Size {
		return backends.ErrConflict.Errorf("volume %q has been cut short: its filesystem has %s, and its device only %s; it is untouched: restore it from a backup, or give it back its size and repair it",
			l.Name, backends.FormatSize(w.super.Size), backends.FormatSize(size))
	}
	return err
}

// format runs mkfs on a volume whose labels say Blank or Formatting. The labels may be stale, so it also inspects the
// device: mkfs runs only if the device reads as empty, or holds only what our own interrupted mkfs left.
func (w *workMount) format(ctx context.Context, readOnly bool) (err error) {
	l := w.volume.Labels
	if w.super, err = host.ReadSuperblock(w.device); err != nil {
		return err
	}
	if w.super.FSType != "" && !w.super.Unfinished && (l.Setup == backends.Formatting || l.FSID == w.super.ID) {
		return w.acceptFilesystem(ctx)
	}
	if readOnly {
		return backends.ErrConflict.Errorf("volume %q has no filesystem yet, and a read-only mount never makes one; mount it writable once", l.Name)
	}
	if unused, err := w.isUnused(ctx); err != nil {
		return err
	} else if !unused {
		return backends.ErrConflict.Errorf("volume %q should be blank, but holds data; it is untouched: find out what wrote to it, and delete it only if that is not needed", l.Name)
	}
	id := cmp.Or(l.FSID, host.NewFilesystemID())
	err = w.updateLabels(ctx, &w.volume, func(now *backends.Labels) error {
		if now.Setup != l.Setup || now.FSID != l.FSID {
			return backends.ErrUnavailable.Errorf("another node has just changed volume %q; try again", l.Name)
		}
		now.Setup, now.FSID = backends.Formatting, id
		return nil
	})
	if err != nil {
		return err
	}
	disk := host.Disk{ID: id, Path: w.device.Name(), Size: w.volume.Size, BytesPerInode: l.BytesPerInode, Zeroed: w.source.Zeroed}
	if err := host.Format(ctx, disk, l.FSType); err != nil {
		return err
	}
	// Set the state in memory too. A backend with immutable labels infers the state from the disk, and would now report
	// Ready, so that the root directory would never be initialised.
	err = w.setLabels(ctx, func(l *backends.Labels) { l.Setup = backends.Formatted })
	w.volume.Labels.Setup = backends.Formatted
	return err
}

// acceptFilesystem advances the labels of a volume whose mkfs turns out to have finished: to Formatted, or to Ready if
// the filesystem has ever been mounted.
func (w *workMount) acceptFilesystem(ctx context.Context) error {
	if err := w.checkFilesystem(); err != nil {
		return err
	}
	isUsed := w.super.LastMount != 0 || w.mountedElsewhere
	return w.setLabels(ctx, func(l *backends.Labels) {
		if l.Setup = backends.Formatted; isUsed || l.Mounted {
			l.Setup, l.Mounted = backends.Ready, true
		}
	})
}

// isUnused reports whether it is certain that a device holds no user data, so that mkfs may run. It is for a device
// that has no finished filesystem of ours.
func (w *workMount) isUnused(ctx context.Context) (bool, error) {
	l := w.volume.Labels
	if w.mountedElsewhere || l.Mounted && l.Setup == backends.Blank {
		return false, nil
	}
	size, err := w.device.Seek(0, io.SeekEnd)
	if err != nil {
		return false, err
	}
	if w.source.Encrypted && l.Setup == backends.Blank {
		if noise, err := blockfs.EndsAreNoise(w.device, size); err != nil {
			return false, err
		} else if noise {
			// An unwritten encrypted device reads as noise and cannot be proved blank, so it gets the same checks as a
			// device whose mkfs was interrupted.
			l.Setup = backends.Formatting
		}
	}
	blank, err := host.IsBlank(ctx, w.device)
	if err != nil || !blank && (l.Setup == backends.Blank || l.Mounted) {
		return false, err
	}
	if !blank {
		signature, err := host.Signature(ctx, w.device.Name())
		if err != nil || signature != "" && !w.super.Unfinished {
			return false, err
		}
	}
	// firstWrites is the most that mkfs writes elsewhere before it first writes at the start of the device.
	const firstWrites = 128 << 10
	traces, err := blockfs.FindTraces(ctx, w.device, size)
	if l.Setup == backends.Blank {
		return traces.Written == 0, err
	}
	return !traces.HasUsedJournal && (!blank || traces.Written <= firstWrites), err
}
