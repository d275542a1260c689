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

// workMount is an open volume together with its directory under staging/, where one call mounts it to format, check,
// grow or freeze it out of any pod's sight. The mount lasts only for that call, so that nothing but pods' mounts keeps
// a volume open. It is unrelated to [Engine.Stage] and to CSI's staging.
type workMount struct {
	*lockedVolume
	volume backends.Volume
	source backends.Source
	dir    string

	// device is the open device, or nil if the source is a directory. super is its superblock as last read.
	device *os.File
	super  host.Superblock

	// options are the mount options of the request that is being served.
	options mountOptions

	// mountedElsewhere is set if the device was already mounted, in any mount namespace, when this call opened it.
	mountedElsewhere bool
	isMounted        bool
}

// withOpen has the backend open the volume, and runs op. It neither mounts the volume nor writes to it. The caller's
// release closes the volume, and removes any work mount that op has left.
func (lv *lockedVolume) withOpen(ctx context.Context, v backends.Volume, op func(context.Context, *workMount) error) (err error) {
	w := &workMount{lockedVolume: lv, volume: v, dir: lv.path(stagingDir, lv.key)}
	if err := cmp.Or(checkInitState(v.Labels), host.MakeDir(lv.path(stagingDir))); err != nil {
		return err
	}
	if err := host.MakeDir(w.dir); err != nil {
		return err
	}
	// A killed call may have left its work mount.
	if err := host.Unmount(w.dir); err != nil {
		return err
	}
	shared := lv.pool.Kind.Reach != backends.OwnNode
	if shared {
		// A lock or an attachment that Open takes on a server survives a crash of this node, so the directory that
		// tells gc to close the volume must survive it too.
		if err := host.Sync(lv.path(stagingDir)); err != nil {
			return err
		}
	}
	if w.source, err = lv.backend.Open(ctx, v); err != nil {
		return err
	}
	if w.source.Done != nil {
		defer w.source.Done()
	}
	host.Checkpoint("opened")
	if shared && v.Existing == "" {
		// Read the labels again. Until Open, another node could have formatted, claimed, grown or replaced the volume.
		if w.volume, err = lv.backend.Lookup(ctx, lv.key); err != nil {
			return err
		}
		if err := cmp.Or(checkInitState(w.volume.Labels), w.volume.Labels.CheckVolumeMode(v.Labels.IsBlock())); err != nil {
			return err
		}
	}
	if w.source.Device != "" {
		if w.device, err = os.Open(w.source.Device); err != nil {
			return err
		}
		defer w.device.Close()
		ctx = host.Inherit(ctx, w.device)
	}
	return op(ctx, w)
}

// prepareAndMount formats or repairs the volume if necessary, mounts it at the work mount, and initialises the root
// directory of a new one. If readOnly is set, it writes to the volume only to replay a journal, or to finish what an
// earlier call began.
func (w *workMount) prepareAndMount(ctx context.Context, readOnly bool) error {
	if w.volume.Labels.IsBlock() {
		return w.prepareRawBlock(ctx)
	}
	if w.device != nil {
		if err := w.prepareDevice(ctx, readOnly); err != nil {
			return err
		}
	}
	isNew := w.volume.Labels.Setup == backends.Formatted
	if err := w.mountSource(readOnly && !isNew); err != nil {
		return err
	}
	if err := w.checkHealth(ctx, readOnly); err != nil || !isNew {
		return err
	}
	return w.initRootDir(ctx)
}

// checkHealth refuses a filesystem that has shut down after errors, or that is frozen, so that a new pod is not given a
// mount that cannot work.
func (w *workMount) checkHealth(ctx context.Context, readOnly bool) error {
	name := w.volume.Labels.Name
	if err := blockfs.CheckRunning(w.dir); err != nil {
		return backends.ErrUnavailable.Errorf("volume %q has failed: %w; see dmesg, and stop all of its pods, so that it is mounted again from scratch", name, err)
	}
	if !w.mountedElsewhere {
		return nil
	}
	if w.thawUnlessInUse(ctx, w.dir); readOnly {
		return nil
	}
	frozen, err := blockfs.IsFrozen(ctx, w.dir)
	if frozen {
		return backends.ErrUnavailable.Errorf("volume %q is frozen, so writes to it would hang; try again when the backup that froze it has finished, or thaw it with `fsfreeze -u`", name)
	}
	return err
}

func (w *workMount) setLabels(ctx context.Context, change func(*backends.Labels)) error {
	return w.lockedVolume.setLabels(ctx, &w.volume, change)
}

// initRootDir empties the root directory of a new volume, sets its mode, and marks the volume Ready, so that this
// happens only once.
func (w *workMount) initRootDir(ctx context.Context) error {
	mode, err := strconv.ParseUint(cmp.Or(w.volume.Labels.Mode, backends.ModeOption.Default), 8, 12)
	if err != nil {
		return fmt.Errorf("the mode of volume %q is damaged: %w", w.volume.Labels.Name, err)
	}
	// mkfs creates lost+found, and databases refuse to initialise a directory that is not empty.
	lostAndFound := filepath.Join(w.dir, "lost+found")
	switch err := unix.Rmdir(lostAndFound); err {
	case nil, unix.ENOENT, unix.ENOTEMPTY, unix.ENOTDIR:
	default:
		return &fs.PathError{Op: "rmdir", Path: lostAndFound, Err: err}
	}
	if err := unix.Chmod(w.dir, uint32(mode)); err != nil {
		return &fs.PathError{Op: "chmod", Path: w.dir, Err: err}
	}
	if err := host.Sync(w.dir); err != nil {
		return err
	}
	return w.setLabels(ctx, func(l *backends.Labels) { l.Setup = backends.Ready })
}
