package engine

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// A raw block volume has no filesystem. Mounting it means bind-mounting its device file onto an empty file. A bind
// mount does not keep a device open, so a [host.Holder] does that for as long as the volume has any mount.

// holderDocument is the content of holderMark.
type holderDocument struct {
	host.Versioned
	host.Holder
}

// readHolder returns the holder that is stored in the volume's holderMark, or nil if there is no such mark. It does not
// need the volume's lock.
func (e *Engine) readHolder(key string) (*host.Holder, error) {
	var mark holderDocument
	if err := host.ReadDocument(e.path(recordsDir, key, string(holderMark)), &mark); err != nil {
		return nil, host.IgnoreMissing(err)
	}
	return &mark.Holder, nil
}

// checkVolumeMode refuses a request for a raw block volume if the backend has no devices, or if the volume is a pod's
// own and not a PV.
func (e *Engine) checkVolumeMode(r Request, fullName string) error {
	switch {
	case r.Block && !e.pool.Kind.Block:
		return backends.ErrInvalid.Errorf("the backend %s has no devices, and so no raw block volumes; use another pool, or the volumeMode Filesystem", e.pool.Kind.Name)
	case r.Block && (isInline(fullName) || r.Pod != nil && !IsPV(r.Name)):
		return backends.ErrDenied.Errorf("a pod's own volume cannot be a raw block volume; use a claim, or a PersistentVolume with a dot in its name")
	}
	return nil
}

// errNoFiles is the error for a call that needs a volume's files, and was given a raw block volume.
func errNoFiles(name string) error {
	return backends.ErrInvalid.Errorf("%q is a raw block volume, and has no files to export, import, back up or move; take a snapshot, or mount it and copy the device with dd", name)
}

// requireSameMode refuses to mount a pre-provisioned volume as a filesystem and as a raw device at the same time. Such
// a volume has no label that records its mode, so its current mounts are checked instead.
func (lv *lockedVolume) requireSameMode(r Request) error {
	refs, err := lv.mountRefs(lv.key)
	if i := slices.IndexFunc(refs, func(ref mountRef) bool { return ref.mounted && ref.Block != r.Block }); i >= 0 {
		return backends.ErrConflict.Errorf("the storage is mounted with the other volumeMode at %s; unmount that first", refs[i].Dir)
	}
	return err
}

// prepareRawBlock is prepareAndMount for a raw block volume. It checks that the device can be read and marks the volume
// Ready, and writes nothing to the device.
func (w *workMount) prepareRawBlock(ctx context.Context) error {
	if err := host.ProbeDevice(w.device.Name()); err != nil {
		return backends.ErrUnavailable.Errorf("volume %q has failed: %w; see dmesg, and stop all of its pods, so that it is mounted again from scratch", w.volume.Labels.Name, err)
	}
	w.isMounted = true
	return w.setLabels(ctx, func(l *backends.Labels) { l.Setup = backends.Ready })
}

// openHolder opens the holder of the volume's device, and first creates it if it does not exist.
func (w *workMount) openHolder() (loop host.Loop, err error) {
	holder, err := host.HolderFor(w.device, targetID(w.path(recordsDir, w.key)))
	if err != nil {
		return loop, err
	}
	earlier, err := w.readHolder(w.key)
	if err != nil {
		return loop, err
	}
	if earlier != nil && *earlier == holder {
		return holder.Hold()
	}
	if earlier != nil {
		if exists, err := earlier.Exists(); err != nil {
			return loop, err
		} else if exists {
			return loop, backends.ErrUnavailable.Errorf("volume %q has lost its device %s, which its pods still have; stop them all, so that it is mounted again from scratch", w.volume.Labels.Name, earlier.Path)
		}
	}
	if err := host.WriteDocument(w.markPath(holderMark), &holderDocument{Holder: holder}); err != nil {
		return loop, err
	}
	return holder.Hold()
}

// publishDevice bind-mounts the volume's device at path, unless it is there already. A read-only mount gets the holder,
// which refuses writes, in place of the device.
func (w *workMount) publishDevice(path string, readOnly bool) error {
	holder, err := w.openHolder()
	if err != nil {
		return err
	}
	defer holder.Close()
	host.Checkpoint("held")
	node, other := w.device.Name(), holder.Name()
	if readOnly {
		node, other = other, node
		// Drop the holder's page cache, which may hold blocks that a writer has changed since they were read.
		if err := unix.IoctlSetInt(int(holder.Fd()), unix.BLKFLSBUF, 0); err != nil {
			return os.NewSyscallError("BLKFLSBUF", err)
		}
	}
	mounted, err := host.IsMountPoint(path)
	switch {
	case err != nil:
		return err
	case !mounted:
		return host.PublishDevice(node, path)
	case isSameDevice(path, node):
		return nil
	case isSameDevice(path, other):
		return errReadOnlyMismatch(path, readOnly)
	}
	return errTargetOccupied(path)
}

func isSameDevice(a, b string) bool {
	first, firstErr := host.DeviceAt(a)
	second, secondErr := host.DeviceAt(b)
	return firstErr == nil && secondErr == nil && first == second
}

// growDevice finishes the growth of a raw block volume. It resizes the holder, so that read-only mounts see the new
// size too.
func (w *workMount) growDevice(ctx context.Context) error {
	size, err := w.device.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if size < w.volume.Size {
		return backends.ErrUnavailable.Errorf("volume %q has its new storage, but %s still has only %s; try again, or restart its pods", w.volume.Labels.Name, w.device.Name(), backends.FormatSize(size))
	}
	if err := w.resizeHolder(); err != nil {
		return err
	}
	return w.endGrowth(ctx, size)
}

func (lv *lockedVolume) resizeHolder() error {
	holder, err := lv.readHolder(lv.key)
	if holder == nil {
		return err
	}
	loop, err := holder.Open()
	if errors.Is(err, host.ErrNoLoop) {
		return nil
	} else if err != nil {
		return err
	}
	defer loop.Close()
	return loop.RereadSize()
}

// withRawBlockCloneSource is withCloneSource for a raw block volume. There is no filesystem to freeze, so the capture
// watches the device's write counters, and fails if anything was written meanwhile.
func (w *workMount) withRawBlockCloneSource(op func(backends.CloneSource) error) error {
	wasWritten := func() bool { return false }
	check := func() error {
		if !wasWritten() {
			return nil
		}
		return backends.ErrInUse.Errorf("%w: the raw block volume %q cannot be frozen; stop its writers for the copy, or keep the pool on storage that copies in an instant, such as a filesystem with reflinks",
			backends.ErrWritten, w.volume.Labels.Name)
	}
	return op(backends.CloneSource{Volume: w.volume, Check: check, Hold: func(capture func() error) error {
		if err := w.device.Sync(); err != nil {
			return err
		}
		wasWritten = host.WatchWrites(w.device.Name())
		if err := capture(); err != nil {
			return err
		}
		host.Checkpoint("device-captured")
		return check()
	}})
}

// releaseHolder flushes the device and removes its holder, if it has one.
func (lv *lockedVolume) releaseHolder(ctx context.Context) error {
	holder, err := lv.readHolder(lv.key)
	if holder == nil {
		return err
	}
	// A failed flush is only logged, because a broken disk must not keep the pod from stopping.
	if err := lv.withIOAbort(ctx, holder.Flush); err != nil {
		log.Printf("the last writes to %s may be lost: %v", lv.key, err)
	}
	return holder.Release(ctx)
}

// removeBindFile removes the file onto which a raw block volume was bind-mounted. That also makes the kernel remove the
// copies of the bind mount in other mount namespaces.
func (r record) removeBindFile() error {
	if !r.Block {
		return nil
	}
	info, err := os.Lstat(r.Dir)
	if err == nil && isEmptyFile(info) {
		err = os.Remove(r.Dir)
	}
	if errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EROFS) {
		return nil
	}
	return host.IgnoreMissing(err)
}

func isEmptyFile(info fs.FileInfo) bool { return info.Mode().IsRegular() && info.Size() == 0 }

// checkDeviceAt fails if the device that is bind-mounted at path no longer works. It does not need the volume's lock.
func (e *Engine) checkDeviceAt(ctx context.Context, key, path string) error {
	holder, err := e.readHolder(key)
	if holder == nil {
		return errors.Join(errors.New("nothing is known to hold its device"), err)
	}
	return holder.Check(ctx, path)
}
