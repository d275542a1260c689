package image

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

type fileID struct{ device, inode uint64 }

func identify(image *os.File) (fileID, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(image.Fd()), &stat); err != nil {
		return fileID{}, &fs.PathError{Op: "fstat", Path: image.Name(), Err: err}
	}
	return fileID{stat.Dev, stat.Ino}, nil
}

func (id fileID) loopNumbers() host.LoopNumbers { return host.LoopNumbersFor(id.device, id.inode) }

func (id fileID) isFileOf(status *unix.LoopInfo64) bool {
	return id == fileID{status.Device, status.Inode}
}

// inspectLoop opens a device and identifies its file.
func inspectLoop(path string) (host.Loop, fileID, error) {
	device, status, err := host.OpenLoop(path)
	if err != nil {
		return device, fileID{}, err
	}
	return device, fileID{status.Device, status.Inode}, nil
}

// findLoop opens the device that the image has, or returns host.ErrNoLoop.
func findLoop(image *os.File) (host.Loop, error) {
	id, err := identify(image)
	if err != nil {
		return host.Loop{}, err
	}
	return id.loopNumbers().Find(id.isFileOf)
}

// openLoop opens the image's device, and sets one up if need be. A new device has autoclear:
// it lets go of the image once it is neither open nor mounted, so a killed call leaks none.
func (b backend) openLoop(ctx context.Context, key string, image *os.File, sectorSize int) (host.Loop, error) {
	if device, err := findLoop(image); !errors.Is(err, host.ErrNoLoop) {
		return device, err
	}
	if err := lockImage(ctx, image); err != nil {
		return host.Loop{}, err
	}
	id, err := identify(image)
	if err != nil {
		return host.Loop{}, err
	}
	// The kernel drops the flag for direct I/O where the file cannot have it.
	config := unix.LoopConfig{Fd: uint32(image.Fd()), Size: uint32(sectorSize)}
	config.Info.Flags = unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO
	copy(config.Info.File_name[:unix.LO_NAME_SIZE-1], image.Name())
	if device, ok := b.spares.reuse(ctx, key, id.loopNumbers(), &config); ok {
		return device, nil
	}
	return id.loopNumbers().Configure(&config)
}

// lockImage takes a flock on the image. It fails while the image has a loop device of
// ours, or is mounted through anybody else's. A loop device keeps the descriptor that
// it was given, and so the lock. That is why an image never gets two devices.
func lockImage(ctx context.Context, image *os.File) error {
	shortCtx, cancel := context.WithTimeout(ctx, host.Lingering)
	defer cancel()
	err := host.Poll(shortCtx, func() (bool, error) { return host.TryLock(image) })
	if errors.Is(err, context.DeadlineExceeded) {
		return backends.ErrInUse.Errorf("%[1]s is still in use, perhaps in another mount namespace; `losetup -j %[1]s` shows its device; if it was unmounted while frozen, mount and unmount it once", image.Name())
	}
	if err != nil {
		return err
	}
	return checkNoOtherMount(image)
}

// checkNoOtherMount fails if somebody has mounted the image by hand, through a loop device of their own.
func checkNoOtherMount(image *os.File) error {
	// The kernel grants a write lease only on a file that nothing else has open. If it does, there is no need to scan
	// the loop devices.
	if _, err := unix.FcntlInt(image.Fd(), unix.F_SETLEASE, unix.F_WRLCK); err == nil {
		_, err = unix.FcntlInt(image.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
		return os.NewSyscallError("fcntl", err)
	}
	id, err := identify(image)
	if err != nil {
		return err
	}
	for _, device := range scanLoops()[filepath.Base(filepath.Dir(image.Name()))] {
		if busy, _ := host.IsDeviceBusy(device.path); busy && isBackedBy(device.path, id) {
			return backends.ErrInUse.Errorf("%s is mounted through %s, which Stowage did not set up; unmount that first", image.Name(), device.path)
		}
	}
	return nil
}

// removeLoop detaches the image from its device, and removes the device from the
// kernel, because its refusal of discards would otherwise pass to its next user.
func removeLoop(ctx context.Context, image *os.File) error {
	return releaseLoop(ctx, image, func(host.LoopNumbers) {})
}

// releaseLoop is removeLoop, except that keep is first given the chance to make the device a spare.
// If another mount namespace still has the device mounted, autoclear detaches it later.
func releaseLoop(ctx context.Context, image *os.File, keep func(host.LoopNumbers)) error {
	id, err := identify(image)
	if err != nil {
		return err
	}
	if device, err := findLoop(image); err == nil {
		err := device.SetAutoclear(true)
		busy, _ := host.IsDeviceBusy(device.Name())
		device.Close()
		if busy || err != nil {
			return err
		}
	} else if !errors.Is(err, host.ErrNoLoop) {
		return err
	}
	keep(id.loopNumbers())
	id.loopNumbers().Remove(ctx, id.isFileOf)
	return nil
}
