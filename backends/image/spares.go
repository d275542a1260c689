package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	// maxSpares is the limit for one pool.
	maxSpares = 16

	// sparePrefix starts the name of a spare's file, as losetup shows it.
	sparePrefix = "stowage-spare:"
)

// spares are loop devices that are kept for their volumes' next mounts.
//
// The kernel freezes a device's queue when its discards are turned off, and again
// when it is removed, and each freeze takes longer than all the rest of a call.
// So after a volume's last unmount its device is not removed, but given an empty
// file in memory. It keeps its refusal of discards, no other program is offered
// it, and it holds neither the image nor the pool's disk.
//
// dir has a symbolic link from the volume's key to the device. The link is made
// first and removed last, so it means only that the device may be a spare.
type spares struct{ dir string }

func (s spares) link(key string) string { return filepath.Join(s.dir, key) }

// isSpareOf returns a test for the volume's spare.
func isSpareOf(key string) func(*unix.LoopInfo64) bool {
	return func(status *unix.LoopInfo64) bool { return status.File_name == spareName(key) }
}

func spareName(key string) (name [unix.LO_NAME_SIZE]byte) {
	copy(name[:unix.LO_NAME_SIZE-1], sparePrefix+key)
	return name
}

// find returns the device that the volume's link names.
func (s spares) find(key string) (number host.LoopNumber, err error) {
	if err := host.CheckDir(s.dir); err != nil {
		return 0, err
	}
	device, err := os.Readlink(s.link(key))
	if err != nil {
		return 0, err
	}
	if _, err := fmt.Sscanf(device, "/dev/loop%d", &number); err != nil || number.Path() != device {
		return 0, backends.ErrInvalid.Errorf("%s does not lead to a loop device; remove it", s.link(key))
	}
	return number, nil
}

// keep makes a spare of the device that has just let go of the volume's image.
// If it cannot, the device stays unbound, and the caller removes it.
func (s spares) keep(ctx context.Context, key string, numbers host.LoopNumbers) {
	i := slices.IndexFunc(numbers[:], host.LoopNumber.IsUnbound)
	// A killed call may have left a link, and an older driver a second device.
	if i < 0 || s.remove(ctx, key) != nil || host.MakeDir(s.dir) != nil {
		return
	}
	// The lock keeps the count exact, and keeps gc from removing the link before the spare exists.
	lock, err := os.Open(s.dir)
	if err != nil {
		return
	}
	defer lock.Close()
	if locked, _ := host.TryLock(lock); !locked {
		return
	}
	if kept, err := lock.Readdirnames(0); err != nil || len(kept) >= maxSpares {
		return
	}
	if os.Symlink(numbers[i].Path(), s.link(key)) == nil && s.attachEmptyFile(key, numbers[i]) != nil {
		_ = os.Remove(s.link(key)) // gc tries again
	}
}

func (s spares) attachEmptyFile(key string, number host.LoopNumber) error {
	const longestName = 249 // for memfd_create
	name := sparePrefix + s.link(key)
	fd, err := unix.MemfdCreate(name[:min(len(name), longestName)], unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	device, err := number.Configure(&unix.LoopConfig{Fd: uint32(fd), Info: unix.LoopInfo64{File_name: spareName(key)}})
	if err != nil {
		return err
	}
	defer device.Close()
	// The effect of `blockdev --setro` would otherwise last into the next mount.
	_ = unix.IoctlSetPointerInt(int(device.Fd()), unix.BLKROSET, 0)
	return nil
}

// reuse gives the volume's spare, if it has one, the image that config describes.
func (s spares) reuse(ctx context.Context, key string, numbers host.LoopNumbers, config *unix.LoopConfig) (_ host.Loop, ok bool) {
	number, err := s.find(key)
	if err != nil {
		return host.Loop{}, false
	}
	// If the image has been replaced, later calls would not look for its device at this number.
	if slices.Contains(numbers[:], number) && number.Detach(isSpareOf(key)) == nil {
		if device, err := number.Configure(config); err == nil {
			_ = os.Remove(s.link(key)) // a link that stays is harmless
			return device, true
		}
	}
	_ = s.remove(ctx, key) // gc tries again
	return host.Loop{}, false
}

// remove takes the volume's spare, if it has one, out of the kernel.
func (s spares) remove(ctx context.Context, key string) error {
	number, err := s.find(key)
	if err != nil {
		return host.IgnoreMissing(err)
	}
	if err := number.Detach(isSpareOf(key)); err != nil {
		return err
	}
	shortCtx, cancel := context.WithTimeout(ctx, host.Lingering)
	defer cancel()
	if err := number.Remove(shortCtx, isSpareOf(key)); errors.Is(err, context.DeadlineExceeded) {
		return backends.ErrInUse.Errorf("the spare loop device %[1]s is open; `fuser -v %[1]s` lists the processes", number.Path())
	} else if err != nil {
		return fmt.Errorf("removing the spare loop device %s: %w", number.Path(), err)
	}
	return host.IgnoreMissing(os.Remove(s.link(key)))
}

// DropCaches removes the pool's spare loop devices.
func (b backend) DropCaches(ctx context.Context) error {
	links, err := host.ReadDir(b.spares.dir)
	if len(links) == 0 {
		return err
	}
	lock, err := host.LockDir(ctx, b.spares.dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	for _, link := range links {
		// A removal that is cut short leaves the device free for any program, still refusing discards.
		if ctx.Err() != nil {
			return errors.Join(err, fmt.Errorf("no time is left to remove the spare loop devices: %w", ctx.Err()))
		}
		if backends.IsKey(link.Name()) {
			err = errors.Join(err, b.spares.remove(ctx, link.Name()))
		}
	}
	return err
}
