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
	"stowage/driver/internal/blockfs"
)

// staged is a volume that is open, and that stage mounts where no pod sees it. It
// stays there only for one call, so that nothing but pods' mounts keeps a volume open.
type staged struct {
	*held
	volume backends.Volume
	source backends.Source
	dir    string

	// device is nil unless the source is one. super is what it last held.
	device *os.File
	super  host.Superblock

	// options are those of the mount that it is staged for.
	options mountOptions

	// isShared is set if the device was mounted already, in any mount namespace.
	isShared  bool
	isMounted bool
}

// withOpen opens the volume and runs op. It writes nothing to the volume. The
// caller's release undoes it, and any mount that op has left.
func (h *held) withOpen(ctx context.Context, v backends.Volume, op func(context.Context, *staged) error) (err error) {
	s := &staged{held: h, volume: v, dir: h.path(stagingDir, h.key)}
	if err := cmp.Or(checkSetup(v.Labels), host.MakeDir(h.path(stagingDir))); err != nil {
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
	if shared && v.Existing == "" {
		// Until Open, another node could have formatted, claimed, grown or replaced it.
		if s.volume, err = h.backend.Lookup(ctx, h.key); err != nil {
			return err
		}
		if err := cmp.Or(checkSetup(s.volume.Labels), s.volume.Labels.CheckVolumeMode(v.Labels.IsBlock())); err != nil {
			return err
		}
	}
	if s.source.Device != "" {
		if s.device, err = os.Open(s.source.Device); err != nil {
			return err
		}
		defer s.device.Close()
		ctx = host.Inherit(ctx, s.device)
	}
	return op(ctx, s)
}

// stage makes the volume ready for use, and mounts it. For a reader it writes to
// the volume only to replay a journal, or to finish what an earlier call began.
func (s *staged) stage(ctx context.Context, readOnly bool) error {
	if s.volume.Labels.IsBlock() {
		return s.stageDevice(ctx)
	}
	if s.device != nil {
		if err := s.prepareDevice(ctx, readOnly); err != nil {
			return err
		}
	}
	isNew := s.volume.Labels.Setup == backends.Formatted
	if err := s.mountSource(readOnly && !isNew); err != nil {
		return err
	}
	if err := s.checkHealth(ctx, readOnly); err != nil || !isNew {
		return err
	}
	return s.prepareTop(ctx)
}

// checkHealth keeps a filesystem that has failed under one pod from the next.
func (s *staged) checkHealth(ctx context.Context, readOnly bool) error {
	name := s.volume.Labels.Name
	if err := blockfs.CheckRunning(s.dir); err != nil {
		return backends.ErrUnavailable.Errorf("volume %q has failed: %w; see dmesg, and stop all of its pods, after which it mounts afresh", name, err)
	}
	if !s.isShared {
		return nil
	}
	if s.thawIfAbandoned(ctx, s.dir); readOnly {
		return nil
	}
	frozen, err := blockfs.IsFrozen(ctx, s.dir)
	if frozen {
		return backends.ErrUnavailable.Errorf("volume %q is frozen, so writes to it would hang; try again when the backup that froze it has finished, or thaw it with `fsfreeze -u`", name)
	}
	return err
}

func (s *staged) setLabels(ctx context.Context, change func(*backends.Labels)) error {
	return s.held.setLabels(ctx, &s.volume, change)
}

// prepareTop makes a new volume empty and gives it its mode, once.
func (s *staged) prepareTop(ctx context.Context) error {
	mode, err := strconv.ParseUint(cmp.Or(s.volume.Labels.Mode, backends.ModeOption.Default), 8, 12)
	if err != nil {
		return fmt.Errorf("the mode of volume %q is damaged: %w", s.volume.Labels.Name, err)
	}
	// mkfs makes a lost+found, which stops database initialisers.
	lostAndFound := filepath.Join(s.dir, "lost+found")
	switch err := unix.Rmdir(lostAndFound); err {
	case nil, unix.ENOENT, unix.ENOTEMPTY, unix.ENOTDIR:
	default:
		return &fs.PathError{Op: "rmdir", Path: lostAndFound, Err: err}
	}
	if err := unix.Chmod(s.dir, uint32(mode)); err != nil {
		return &fs.PathError{Op: "chmod", Path: s.dir, Err: err}
	}
	if err := host.Sync(s.dir); err != nil {
		return err
	}
	return s.setLabels(ctx, func(l *backends.Labels) { l.Setup = backends.Ready })
}
