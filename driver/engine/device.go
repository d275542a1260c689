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

// prepareDevice leaves the device with the filesystem that its labels promise, fit to be mounted.
func (s *staged) prepareDevice(ctx context.Context, readOnly bool) (err error) {
	if s.isShared, err = host.IsDeviceBusy(s.device.Name()); err != nil {
		return err
	}
	if setup := s.volume.Labels.Setup; setup == backends.Blank || setup == backends.Formatting {
		if err := s.format(ctx, readOnly); err != nil {
			return err
		}
	}
	if err := s.checkFilesystem(); err != nil {
		return err
	}
	if err := s.finishResize(ctx); err != nil {
		return err
	}
	switch name := s.volume.Labels.Name; {
	case s.isShared && !s.super.HasErrors, !s.super.NeedsCheck:
		return nil
	case readOnly:
		log.Printf("%s needs a check, and is mounted read-only as it is", name)
		return nil
	case s.isShared:
		return backends.ErrUnavailable.Errorf("the filesystem of volume %q has errors; see dmesg, and stop all of its pods, so that the next mount can check it", name)
	case s.volume.Existing != "":
		return backends.ErrConflict.Errorf("the filesystem of %q needs a check, and Stowage repairs only what it made; attach it and run e2fsck, or mount it read-only", name)
	}
	return s.repair(func() error { return host.CheckExt4(ctx, s.device.Name()) })
}

// repair runs e2fsck, and does not take its word for the outcome.
func (s *staged) repair(e2fsck func() error) error {
	if err := e2fsck(); err != nil {
		return err
	}
	if err := s.checkFilesystem(); err != nil || !s.super.NeedsCheck {
		return err
	}
	return backends.ErrConflict.Errorf("the filesystem of volume %q still has errors, though e2fsck reported success; check the node's copy of it", s.volume.Labels.Name)
}

// checkFilesystem reads the superblock, and fails unless it is this volume's, and whole.
func (s *staged) checkFilesystem() (err error) {
	if s.super, err = host.ReadSuperblock(s.device); err != nil {
		return err
	}
	l := &s.volume.Labels
	if l.FSType = cmp.Or(l.FSType, s.super.FSType, backends.FSTypeOption.Default); s.super.FSType != l.FSType {
		return backends.ErrConflict.Errorf("volume %q should hold %s, but has %s; it is untouched, and is never reformatted: attach it, copy the device, and repair it with %s",
			l.Name, l.FSType, cmp.Or(s.super.FSType, "no valid superblock"), map[string]string{"ext4": "e2fsck", "xfs": "xfs_repair"}[l.FSType])
	}
	// A LUN that has been used again may be another volume's.
	if l.FSID != "" && s.super.ID != l.FSID {
		return backends.ErrConflict.Errorf("%s holds the filesystem %s, but that of volume %q is %s; it is untouched: if the UUID was changed on purpose, change it back",
			s.device.Name(), s.super.ID, l.Name, l.FSID)
	}
	size, err := s.device.Seek(0, io.SeekEnd)
	if err == nil && size < s.super.Size {
		return backends.ErrConflict.Errorf("volume %q has been cut short: its filesystem has %s, and its device only %s; it is untouched: restore it from a backup, or give it back its size and repair it",
			l.Name, backends.FormatSize(s.super.Size), backends.FormatSize(size))
	}
	return err
}

// format gives a volume whose labels say that it has no filesystem one. The
// labels may be stale, so the device has the last word: mkfs runs only on a blank
// one, or on what our own mkfs left when it was cut short.
func (s *staged) format(ctx context.Context, readOnly bool) (err error) {
	l := s.volume.Labels
	if s.super, err = host.ReadSuperblock(s.device); err != nil {
		return err
	}
	if s.super.FSType != "" && !s.super.Unfinished && (l.Setup == backends.Formatting || l.FSID == s.super.ID) {
		return s.acceptFilesystem(ctx)
	}
	if readOnly {
		return backends.ErrConflict.Errorf("volume %q has no filesystem yet, and a read-only mount never makes one; mount it writable once", l.Name)
	}
	if unused, err := s.isUnused(ctx); err != nil {
		return err
	} else if !unused {
		return backends.ErrConflict.Errorf("volume %q should be blank, but holds data; it is untouched: find out what wrote to it, and delete it only if that is not needed", l.Name)
	}
	id := cmp.Or(l.FSID, host.NewFilesystemID())
	err = s.updateLabels(ctx, &s.volume, func(now *backends.Labels) error {
		if now.Setup != l.Setup || now.FSID != l.FSID {
			return backends.ErrUnavailable.Errorf("another node has just changed volume %q; try again", l.Name)
		}
		now.Setup, now.FSID = backends.Formatting, id
		return nil
	})
	if err != nil {
		return err
	}
	disk := host.Disk{ID: id, Path: s.device.Name(), Size: s.volume.Size, BytesPerInode: l.BytesPerInode, Zeroed: s.source.Zeroed}
	if err := host.Format(ctx, disk, l.FSType); err != nil {
		return err
	}
	// Storage whose labels are immutable would now look at the disk, and call it ready.
	err = s.setLabels(ctx, func(l *backends.Labels) { l.Setup = backends.Formatted })
	s.volume.Labels.Setup = backends.Formatted
	return err
}

// acceptFilesystem brings the labels up to a filesystem that mkfs has finished.
func (s *staged) acceptFilesystem(ctx context.Context) error {
	if err := s.checkFilesystem(); err != nil {
		return err
	}
	isUsed := s.super.LastMount != 0 || s.isShared
	return s.setLabels(ctx, func(l *backends.Labels) {
		if l.Setup = backends.Formatted; isUsed || l.Mounted {
			l.Setup, l.Mounted = backends.Ready, true
		}
	})
}

// isUnused reports whether nobody's data can be on a device that has no finished filesystem of ours.
func (s *staged) isUnused(ctx context.Context) (bool, error) {
	l := s.volume.Labels
	if s.isShared || l.Mounted && l.Setup == backends.Blank {
		return false, nil
	}
	size, err := s.device.Seek(0, io.SeekEnd)
	if err != nil {
		return false, err
	}
	if s.source.Encrypted && l.Setup == backends.Blank {
		if noise, err := blockfs.EndsAreNoise(s.device, size); err != nil {
			return false, err
		} else if noise {
			// It cannot be proved blank, so it gets the checks of a mkfs that was cut short.
			l.Setup = backends.Formatting
		}
	}
	blank, err := host.IsBlank(ctx, s.device)
	if err != nil || !blank && (l.Setup == backends.Blank || l.Mounted) {
		return false, err
	}
	if !blank {
		signature, err := host.Signature(ctx, s.device.Name())
		if err != nil || signature != "" && !s.super.Unfinished {
			return false, err
		}
	}
	// A mkfs that has yet to write at the start of the device has written no more than this elsewhere.
	const firstWrites = 128 << 10
	traces, err := blockfs.FindTraces(ctx, s.device, size)
	if l.Setup == backends.Blank {
		return traces.Written == 0, err
	}
	return !traces.HasUsedJournal && (!blank || traces.Written <= firstWrites), err
}
