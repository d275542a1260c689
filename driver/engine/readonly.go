package engine

import (
	"cmp"
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/internal/blockfs"
)

// All mounts of a device share one filesystem in the kernel, which is either read-only or writable. While a volume has
// only read-only mounts, that filesystem is kept read-only. For xfs the device is made read-only too, because xfs
// writes to its log even under a read-only mount if it can. The first writable mount makes both writable again, and the
// existing read-only bind mounts stay read-only.

// mountSource mounts the open volume at the work mount.
func (w *workMount) mountSource(readOnly bool) (err error) {
	switch {
	case w.device == nil:
		err = w.mountWith(0)
	case w.mountedElsewhere:
		err = w.mountAgain(readOnly)
	case readOnly:
		err = w.mountReadOnly()
	default:
		if err = w.endReadOnly(); err == nil {
			err = w.mountWith(0)
		}
	}
	w.isMounted = err == nil
	return err
}

func (w *workMount) mountWith(flags uintptr) error {
	return host.MountSourceWith(w.source, w.volume.Labels, w.dir, flags|w.options.flags&filesystemFlags, w.options.forFilesystem(w.volume.Labels.FSType)...)
}

// mountReadOnly makes the first mount of a filesystem, for a caller that must not write to it.
func (w *workMount) mountReadOnly() error {
	if err := w.makeDeviceWritable(); err != nil {
		return err
	}
	wasReadOnly, err := blockfs.IsReadOnly(w.device)
	if err != nil {
		return err
	}
	if wasReadOnly {
		return w.mountWith(unix.MS_RDONLY) // somebody else made the device read-only, so set no mark
	}
	if w.volume.Labels.FSType != "xfs" {
		return cmp.Or(w.setMark(readOnlyMark, ""), w.mountWith(unix.MS_RDONLY))
	}
	if err := w.setMark(readOnlyMark, bootID()+" "+w.device.Name()); err != nil {
		return err
	}
	// Pin the device. If it vanished with its last mount, the read-only flag would stay set for the next user of its
	// number.
	if w.source.Pin != nil {
		if err := w.source.Pin(); err != nil {
			return err
		}
	}
	if err := blockfs.SetReadOnly(w.device, true); err != nil {
		return err
	}
	if err := w.mountWith(unix.MS_RDONLY); !errors.Is(err, unix.EROFS) {
		return err
	}
	// The filesystem was not unmounted cleanly. Let the kernel replay its journal, or it would show old or torn data.
	if err := w.makeDeviceWritable(); err != nil {
		return err
	}
	return w.mountWith(unix.MS_RDONLY)
}

// mountAgain mounts a filesystem that is already mounted elsewhere. The kernel refuses a read-only flag that differs
// from the filesystem's, so both are tried. For a writer, a filesystem that we mounted read-only is then remounted
// writable.
func (w *workMount) mountAgain(readOnly bool) error {
	isForReaders := w.hasMark(readOnlyMark)
	first, second := uintptr(0), uintptr(unix.MS_RDONLY)
	if isForReaders {
		first, second = second, first
	}
	flags, err := first, w.mountWith(first)
	if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EACCES) {
		flags, err = second, w.mountWith(second)
	}
	switch {
	case err != nil || readOnly:
		return err
	case flags == 0:
		return w.endReadOnly()
	case !isForReaders:
		return backends.ErrUnavailable.Errorf("the filesystem of volume %q has become read-only, as it does after errors; see dmesg, and stop all of its pods, so that it is mounted again from scratch", w.volume.Labels.Name)
	}
	if err := w.makeDeviceWritable(); err != nil {
		return err
	}
	if err := w.mountWith(unix.MS_REMOUNT); err != nil {
		return err
	}
	return w.clearMarks(readOnlyMark)
}

func (lv *lockedVolume) endReadOnly() error {
	if err := lv.makeDeviceWritable(); err != nil {
		return err
	}
	return lv.clearMarks(readOnlyMark)
}

// makeDeviceWritable clears the read-only flag that mountReadOnly set on the device, if it did.
func (lv *lockedVolume) makeDeviceWritable() error {
	text, err := os.ReadFile(lv.markPath(readOnlyMark))
	boot, path, _ := strings.Cut(string(text), " ")
	if err != nil || boot != bootID() {
		return host.IgnoreMissing(err) // after a reboot, the path may name another device
	}
	device, err := os.Open(path)
	if errors.Is(err, unix.ENXIO) || errors.Is(err, unix.ENODEV) {
		return nil
	} else if err != nil {
		return host.IgnoreMissing(err)
	}
	defer device.Close()
	return blockfs.SetReadOnly(device, false)
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Linux always has one
	return strings.TrimSpace(string(id))
}
