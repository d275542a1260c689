package engine

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// staged is a volume that is mounted, writable, where no pod sees it. It stays
// there only for one call, so that nothing but pods' mounts keeps a volume open.
type staged struct {
	*held
	volume backends.Volume
	source backends.Source
	dir    string

	// device is nil unless the source is one.
	device *os.File
}

// withStaged opens and mounts the volume, makes it ready for use, and runs op.
// The caller's release undoes it.
func (h *held) withStaged(ctx context.Context, v backends.Volume, readOnly bool, op func(context.Context, *staged) error) (err error) {
	s := &staged{held: h, volume: v, dir: h.path(stagingDir, h.key)}
	if err := host.MakeDir(h.path(stagingDir)); err != nil {
		return err
	}
	if err := host.MakeDir(s.dir); err != nil {
		return err
	}
	// A call that was killed may have left its mount.
	if err := host.Unmount(s.dir); err != nil {
		return err
	}
	shared := h.pool.Kind.Reach != backends.OwnNode
	if shared {
		// What Open takes on a server outlasts a crash of this node.
		if err := host.Sync(h.path(stagingDir)); err != nil {
			return err
		}
	}
	if s.source, err = h.backend.Open(ctx, v); err != nil {
		return err
	}
	if s.source.Done != nil {
		defer s.source.Done()
	}
	host.Checkpoint("opened")
	if shared && v.Labels.Setup != backends.Ready {
		// Until Open fenced it, another node could have formatted and filled it.
		if s.volume, err = h.backend.Lookup(ctx, h.key); err != nil {
			return err
		}
	}

	if s.source.Device != "" {
		if s.device, err = os.Open(s.source.Device); err != nil {
			return err
		}
		defer s.device.Close()
		ctx = host.Inherit(ctx, s.device)
		if err := s.prepareDevice(ctx, readOnly); err != nil {
			return err
		}
	}
	if err := s.mountSource(); err != nil {
		return err
	}
	if err := s.prepareTop(ctx); err != nil {
		return err
	}
	return op(ctx, s)
}

func (s *staged) mountSource() error {
	return host.MountSource(s.source, s.volume.Labels, s.dir)
}

func (s *staged) setLabels(ctx context.Context, l backends.Labels) error {
	if l == s.volume.Labels {
		return nil
	}
	s.volume.Labels = l
	return s.relabel(ctx, s.volume)
}

func (s *staged) advance(ctx context.Context, to backends.Setup) error {
	labels := s.volume.Labels
	labels.Setup = to
	return s.setLabels(ctx, labels)
}

// prepareDevice leaves the device with the filesystem that its labels promise,
// or fails without having written to it.
func (s *staged) prepareDevice(ctx context.Context, readOnly bool) error {
	if setup := s.volume.Labels.Setup; setup == backends.Blank || setup == backends.Formatting {
		if err := s.format(ctx, readOnly); err != nil {
			return err
		}
	}
	super, err := host.ReadSuperblock(s.device)
	if err != nil {
		return err
	}
	s.volume.Labels.FSType = cmp.Or(s.volume.Labels.FSType, super.FSType, backends.FSTypeOption.Default)
	if want := s.volume.Labels.FSType; super.FSType != want {
		return backends.ErrConflict.Errorf("volume %q should hold %s, but has %s; it is untouched, and is never reformatted: attach it, copy the device, and repair it with %s",
			s.volume.Labels.Name, want, cmp.Or(super.FSType, "no valid superblock"), map[string]string{"ext4": "e2fsck", "xfs": "xfs_repair"}[want])
	}
	if err := s.checkIdentity(super); err != nil {
		return err
	}
	if !super.NeedsCheck {
		return nil
	}
	if busy, err := host.IsDeviceBusy(s.device.Name()); busy || err != nil {
		return err
	}
	return s.offline(func() error { return host.CheckExt4(ctx, s.device.Name()) })
}

// checkIdentity guards against being given another volume's device, as by a
// LUN that has been used again.
func (s *staged) checkIdentity(super host.Superblock) error {
	if want := s.volume.Labels.FSID; want != "" && super.FSType != "" && super.ID != want {
		return backends.ErrConflict.Errorf("%s holds the filesystem %s, but that of volume %q is %s; it is untouched: if the UUID was changed on purpose, change it back",
			s.device.Name(), super.ID, s.volume.Labels.Name, want)
	}
	return nil
}

// format needs both our word that the device is new and its own evidence,
// unless our mkfs on it was cut short.
func (s *staged) format(ctx context.Context, readOnly bool) error {
	name := s.volume.Labels.Name
	if readOnly {
		return backends.ErrConflict.Errorf("volume %q has no filesystem yet, and a read-only mount never makes one; mount it writable once", name)
	}
	if s.volume.Labels.Setup == backends.Blank {
		if blank, err := host.IsBlank(ctx, s.device); err != nil {
			return err
		} else if !blank {
			return backends.ErrConflict.Errorf("volume %q should be blank, but holds data; it is untouched: find out what wrote to it, and delete it only if that is not needed", name)
		}
		labels := s.volume.Labels
		labels.Setup, labels.FSID = backends.Formatting, host.NewFilesystemID()
		if err := s.setLabels(ctx, labels); err != nil {
			return err
		}
	}
	super, err := host.ReadSuperblock(s.device)
	if err = cmp.Or(err, s.checkIdentity(super)); err != nil {
		return err
	}
	disk := host.Disk{ID: s.volume.Labels.FSID, Path: s.device.Name(), Size: s.volume.Size, Zeroed: s.source.Zeroed}
	if err := host.Format(ctx, disk, s.volume.Labels.FSType); err != nil {
		return err
	}
	return s.advance(ctx, backends.Formatted)
}

// offline runs a tool on the unmounted device. e2fsck makes a lost+found,
// which stops database initialisers, so it goes again if it is empty.
func (s *staged) offline(tool func() error) error {
	if err := tool(); err != nil {
		return err
	}
	if err := s.mountSource(); err != nil {
		return err
	}
	s.removeLostAndFound()
	return host.Unmount(s.dir)
}

func (s *staged) removeLostAndFound() {
	_ = unix.Rmdir(filepath.Join(s.dir, "lost+found"))
}

// prepareTop makes a new volume empty and gives it its mode, once.
func (s *staged) prepareTop(ctx context.Context) error {
	if s.volume.Labels.Setup != backends.Formatted {
		return nil
	}
	mode, err := strconv.ParseUint(cmp.Or(s.volume.Labels.Mode, backends.ModeOption.Default), 8, 12)
	if err != nil {
		return fmt.Errorf("the mode of volume %q is damaged: %w", s.volume.Labels.Name, err)
	}
	s.removeLostAndFound()
	if err := unix.Chmod(s.dir, uint32(mode)); err != nil {
		return &fs.PathError{Op: "chmod", Path: s.dir, Err: err}
	}
	if err := host.Sync(s.dir); err != nil {
		return err
	}
	return s.advance(ctx, backends.Ready)
}
