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

// A raw block volume has no filesystem. Its mount is a bind of a device's node on
// a file, and for as long as it has one, a [host.Holder] keeps the device open.

// heldDevice is the content of holderMark.
type heldDevice struct {
	host.Versioned
	host.Holder
}

// holderOfVolume returns what the volume's mark says of its holder, or nil if it has no mark. It needs no lock.
func (e *Engine) holderOfVolume(key string) (*host.Holder, error) {
	var mark heldDevice
	if err := host.ReadDocument(e.path(recordsDir, key, string(holderMark)), &mark); err != nil {
		return nil, host.IgnoreMissing(err)
	}
	return &mark.Holder, nil
}

// checkVolumeMode refuses a raw block volume where there can be none.
func (e *Engine) checkVolumeMode(r Request, fullName string) error {
	switch {
	case r.Block && !e.pool.Kind.Block:
		return backends.ErrInvalid.Errorf("the backend %s has no devices, and so no raw block volumes; use another pool, or the volumeMode Filesystem", e.pool.Kind.Name)
	case r.Block && (isInline(fullName) || r.Pod != nil && !IsPV(r.Name)):
		return backends.ErrDenied.Errorf("a pod's own volume cannot be a raw block volume; use a claim, or a PersistentVolume with a dot in its name")
	}
	return nil
}

// errNoFiles is for the calls that work on a volume's files.
func errNoFiles(name string) error {
	return backends.ErrInvalid.Errorf("%q is a raw block volume, and has no files to export, import, back up or move; take a snapshot, or mount it and copy the device with dd", name)
}

// requireSameMode keeps existing storage, which has no label to go by, from being a filesystem and a raw device at once.
func (h *held) requireSameMode(r Request) error {
	uses, err := h.uses(h.key)
	if i := slices.IndexFunc(uses, func(u use) bool { return u.mounted && u.Block != r.Block }); i >= 0 {
		return backends.ErrConflict.Errorf("the storage is mounted with the other volumeMode at %s; unmount that first", uses[i].Dir)
	}
	return err
}

// stageDevice is stage for a raw block volume. It writes nothing to the device.
func (s *staged) stageDevice(ctx context.Context) error {
	if err := host.ProbeDevice(s.device.Name()); err != nil {
		return backends.ErrUnavailable.Errorf("volume %q has failed: %w; see dmesg, and stop all of its pods, after which it mounts afresh", s.volume.Labels.Name, err)
	}
	s.isMounted = true
	return s.setLabels(ctx, func(l *backends.Labels) { l.Setup = backends.Ready })
}

// hold opens the holder of the volume's device, and sets it up if need be.
func (s *staged) hold() (loop host.Loop, err error) {
	holder, err := host.HolderFor(s.device, targetID(s.path(recordsDir, s.key)))
	if err != nil {
		return loop, err
	}
	earlier, err := s.holderOfVolume(s.key)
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
			return loop, backends.ErrUnavailable.Errorf("volume %q has lost its device %s, which its pods still have; stop them all, after which it mounts afresh", s.volume.Labels.Name, earlier.Path)
		}
	}
	if err := host.WriteDocument(s.markPath(holderMark), &heldDevice{Holder: holder}); err != nil {
		return loop, err
	}
	return holder.Hold()
}

// commitDevice makes the open volume's device appear at path, unless it is there already.
func (s *staged) commitDevice(path string, readOnly bool) error {
	holder, err := s.hold()
	if err != nil {
		return err
	}
	defer holder.Close()
	host.Checkpoint("held")
	node, other := s.device.Name(), holder.Name()
	if readOnly {
		node, other = other, node
		// An earlier reader may have left data in the cache that a writer has since changed.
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
		return mountedOtherwise(path, readOnly)
	}
	return occupied(path)
}

func isSameDevice(a, b string) bool {
	first, firstErr := host.DeviceAt(a)
	second, secondErr := host.DeviceAt(b)
	return firstErr == nil && secondErr == nil && first == second
}

// growDevice finishes a growth of the storage, so that readers see it too.
func (s *staged) growDevice(ctx context.Context) error {
	size, err := s.device.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if size < s.volume.Size {
		return backends.ErrUnavailable.Errorf("volume %q has its new storage, but %s still has only %s; try again, or restart its pods", s.volume.Labels.Name, s.device.Name(), backends.FormatSize(size))
	}
	if err := s.resizeHolder(); err != nil {
		return err
	}
	return s.endGrowth(ctx, size)
}

func (h *held) resizeHolder() error {
	holder, err := h.holderOfVolume(h.key)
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

// withDeviceOriginal is withOriginal for a raw block volume, whose writers nothing can make wait.
func (s *staged) withDeviceOriginal(op func(backends.CloneSource) error) error {
	wasWritten := func() bool { return false }
	check := func() error {
		if !wasWritten() {
			return nil
		}
		return backends.ErrInUse.Errorf("%w: the writers of the raw block volume %q cannot be made to wait; stop them for the copy, or keep the pool on storage that copies in an instant, such as a filesystem with reflinks",
			backends.ErrWritten, s.volume.Labels.Name)
	}
	return op(backends.CloneSource{Volume: s.volume, Check: check, Hold: func(capture func() error) error {
		if err := s.device.Sync(); err != nil {
			return err
		}
		wasWritten = host.WatchWrites(s.device.Name())
		if err := capture(); err != nil {
			return err
		}
		host.Checkpoint("device-captured")
		return check()
	}})
}

// releaseHolder writes the device out, and lets go of it.
func (h *held) releaseHolder(ctx context.Context) error {
	holder, err := h.holderOfVolume(h.key)
	if holder == nil {
		return err
	}
	// As with a filesystem, a disk that has failed must not keep the pod from stopping.
	if err := h.unsticking(ctx, holder.Flush); err != nil {
		log.Printf("the last writes to %s may be lost: %v", h.key, err)
	}
	return holder.Release(ctx)
}

// removeFile removes the file on which a device was bound, and so also the copies of that bind in other mount namespaces.
func (r record) removeFile() error {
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

// checkDeviceAt fails if the node that is bound at path no longer works. It needs no lock.
func (e *Engine) checkDeviceAt(ctx context.Context, key, path string) error {
	holder, err := e.holderOfVolume(key)
	if holder == nil {
		return errors.Join(errors.New("nothing is known to hold its device"), err)
	}
	return holder.Check(ctx, path)
}
