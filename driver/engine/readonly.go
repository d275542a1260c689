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

// All mounts of a device share one filesystem in the kernel, which is either
// read-only or writable. While only readers have it, it is read-only, and so is
// the device of an xfs, which writes to its log even under a read-only mount, if it can.
// The first writer makes both writable, and the readers' own mounts stay read-only.

// mountSource mounts the open volume at the staging directory.
func (s *staged) mountSource(readOnly bool) (err error) {
	switch {
	case s.device == nil:
		err = s.mountWith(0)
	case s.isShared:
		err = s.join(readOnly)
	case readOnly:
		err = s.mountForReaders()
	default:
		if err = s.endReadOnly(); err == nil {
			err = s.mountWith(0)
		}
	}
	s.isMounted = err == nil
	return err
}

func (s *staged) mountWith(flags uintptr) error {
	return host.MountSourceWith(s.source, s.volume.Labels, s.dir, flags|s.options.flags&filesystemFlags, s.options.forFilesystem(s.volume.Labels.FSType)...)
}

func (s *staged) mountForReaders() error {
	if err := s.unprotectDevice(); err != nil {
		return err
	}
	wasProtected, err := blockfs.IsReadOnly(s.device)
	if err != nil {
		return err
	}
	if wasProtected {
		return s.mountWith(unix.MS_RDONLY) // by somebody else, so it is left so
	}
	if s.volume.Labels.FSType != "xfs" {
		return cmp.Or(s.setMark(readOnlyMark, ""), s.mountWith(unix.MS_RDONLY))
	}
	if err := s.setMark(readOnlyMark, bootID()+" "+s.device.Name()); err != nil {
		return err
	}
	// A device that vanished with its last mount would still be read-only for its next user.
	if s.source.Pin != nil {
		if err := s.source.Pin(); err != nil {
			return err
		}
	}
	if err := blockfs.SetReadOnly(s.device, true); err != nil {
		return err
	}
	if err := s.mountWith(unix.MS_RDONLY); !errors.Is(err, unix.EROFS) {
		return err
	}
	// It was not unmounted cleanly. Without its journal replayed, it would show old or torn data.
	if err := s.unprotectDevice(); err != nil {
		return err
	}
	return s.mountWith(unix.MS_RDONLY)
}

// join mounts a filesystem that is mounted already. The kernel refuses flags that differ from those it has.
func (s *staged) join(readOnly bool) error {
	isForReaders := s.hasMark(readOnlyMark)
	first, second := uintptr(0), uintptr(unix.MS_RDONLY)
	if isForReaders {
		first, second = second, first
	}
	flags, err := first, s.mountWith(first)
	if errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EACCES) {
		flags, err = second, s.mountWith(second)
	}
	switch {
	case err != nil || readOnly:
		return err
	case flags == 0:
		return s.endReadOnly()
	case !isForReaders:
		return backends.ErrUnavailable.Errorf("the filesystem of volume %q has become read-only, as it does after errors; see dmesg, and stop all of its pods, after which it mounts afresh", s.volume.Labels.Name)
	}
	if err := s.unprotectDevice(); err != nil {
		return err
	}
	if err := s.mountWith(unix.MS_REMOUNT); err != nil {
		return err
	}
	return s.clearMarks(readOnlyMark)
}

func (h *held) endReadOnly() error {
	if err := h.unprotectDevice(); err != nil {
		return err
	}
	return h.clearMarks(readOnlyMark)
}

// unprotectDevice makes writable the device that mountForReaders made read-only.
func (h *held) unprotectDevice() error {
	text, err := os.ReadFile(h.markPath(readOnlyMark))
	boot, path, _ := strings.Cut(string(text), " ")
	if err != nil || boot != bootID() {
		return host.IgnoreMissing(err) // after a reboot the path may be another device's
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
