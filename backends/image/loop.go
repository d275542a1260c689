package image

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// An image's loop device has one of a few numbers that follow from its inode.
// So it is found without a record or a scan, even after a kill, and it is
// never one of the low numbers that other programs use.
const (
	firstLoopNumber = 1 << 10
	loopNumberLimit = 1 << 14 // the kernel's limit where loop.max_part is 63
	numbersPerImage = 8

	// lingering is how long udev may keep a device open after we have let go.
	lingering = 2 * time.Second
)

var errNoLoop = errors.New("the image has no loop device")

// loop is an open loop device.
type loop struct{ *os.File }

type fileID struct{ device, inode uint64 }

func identify(image *os.File) (fileID, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(image.Fd()), &stat); err != nil {
		return fileID{}, &fs.PathError{Op: "fstat", Path: image.Name(), Err: err}
	}
	return fileID{stat.Dev, stat.Ino}, nil
}

func (id fileID) loopNumbers() (numbers [numbersPerImage]int) {
	sum := sha256.Sum256(fmt.Append(nil, id.device, id.inode))
	for i := range numbers {
		numbers[i] = firstLoopNumber + int(binary.BigEndian.Uint32(sum[4*i:])%(loopNumberLimit-firstLoopNumber))
	}
	return numbers
}

func loopPath(number int) string { return "/dev/loop" + strconv.Itoa(number) }

// inspectLoop opens a device and identifies its file, or returns errNoLoop if
// the device does not exist or has no file.
func inspectLoop(path string) (loop, fileID, error) {
	f, err := os.Open(path)
	if err == nil {
		var status *unix.LoopInfo64
		if status, err = unix.IoctlLoopGetStatus64(int(f.Fd())); err == nil {
			return loop{f}, fileID{status.Device, status.Inode}, nil
		}
		f.Close()
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENXIO) || errors.Is(err, unix.ENODEV) {
		err = errNoLoop
	}
	return loop{}, fileID{}, err
}

// findLoop opens the device that the image has, or returns errNoLoop.
func findLoop(image *os.File) (loop, error) {
	id, err := identify(image)
	if err != nil {
		return loop{}, err
	}
	for _, number := range id.loopNumbers() {
		device, file, err := inspectLoop(loopPath(number))
		if errors.Is(err, errNoLoop) {
			continue
		}
		if err != nil || file == id {
			return device, err
		}
		device.Close()
	}
	return loop{}, errNoLoop
}

// openLoop opens the image's device, and sets one up if need be. A new device
// clears itself once it is neither open nor mounted, so a kill leaks none.
func openLoop(ctx context.Context, image *os.File, sectorSize int) (loop, error) {
	if device, err := findLoop(image); !errors.Is(err, errNoLoop) {
		return device, err
	}
	if err := lockImage(ctx, image); err != nil {
		return loop{}, err
	}
	id, err := identify(image)
	if err != nil {
		return loop{}, err
	}
	// The kernel drops the flag for direct I/O where the file cannot have it.
	config := unix.LoopConfig{Fd: uint32(image.Fd()), Size: uint32(sectorSize)}
	config.Info.Flags = unix.LO_FLAGS_AUTOCLEAR | unix.LO_FLAGS_DIRECT_IO
	copy(config.Info.File_name[:unix.LO_NAME_SIZE-1], image.Name())

	for _, number := range id.loopNumbers() {
		if err = controlLoop(unix.LOOP_CTL_ADD, number); err != nil && !errors.Is(err, unix.EEXIST) {
			continue
		}
		var f *os.File
		if f, err = openDevice(loopPath(number)); err != nil {
			continue
		}
		if err = unix.IoctlLoopConfigure(int(f.Fd()), &config); err == nil {
			return loop{f}, nil
		}
		f.Close()
	}
	return loop{}, backends.ErrUnavailable.Errorf("cannot set up a loop device; check that `modprobe loop` works, and that /dev is writable and has loop-control: %w", err)
}

// lockImage fails while the image has a loop device of ours, or is mounted through
// anybody else's. The kernel keeps the descriptor that it was given, so the lock
// lasts as long as the device, and no image ever gets two.
func lockImage(ctx context.Context, image *os.File) error {
	brief, cancel := context.WithTimeout(ctx, lingering)
	defer cancel()
	err := host.Poll(brief, func() (bool, error) { return host.TryLock(image) })
	if errors.Is(err, context.DeadlineExceeded) {
		return backends.ErrInUse.Errorf("%[1]s is still in use, perhaps in another mount namespace; `losetup -j %[1]s` shows its device; if it was unmounted while frozen, mount and unmount it once", image.Name())
	}
	if err != nil {
		return err
	}
	return checkNoOtherMount(image)
}

// checkNoOtherMount looks for an image that somebody has mounted by hand.
func checkNoOtherMount(image *os.File) error {
	// The kernel grants a write lease only on a file that nothing else has open, which spares the search.
	if _, err := unix.FcntlInt(image.Fd(), unix.F_SETLEASE, unix.F_WRLCK); err == nil {
		_, err = unix.FcntlInt(image.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
		return os.NewSyscallError("fcntl", err)
	}
	id, err := identify(image)
	if err != nil {
		return err
	}
	for _, device := range scanLoops()[filepath.Base(filepath.Dir(image.Name()))] {
		if busy, _ := host.IsDeviceBusy(device.path); busy && serves(device.path, id) {
			return backends.ErrInUse.Errorf("%s is mounted through %s, which Stowage did not set up; unmount that first", image.Name(), device.path)
		}
	}
	return nil
}

// removeLoop frees the image's device and removes it from the kernel, or its
// refusal of discards would pass to its next user. A device that another mount
// namespace still holds is left to clear itself.
func removeLoop(ctx context.Context, image *os.File) error {
	id, err := identify(image)
	if err != nil {
		return err
	}
	if device, err := findLoop(image); err == nil {
		err := device.setAutoclear(true)
		busy, _ := host.IsDeviceBusy(device.Name())
		device.Close()
		if busy || err != nil {
			return err
		}
	} else if !errors.Is(err, errNoLoop) {
		return err
	}
	brief, cancel := context.WithTimeout(ctx, lingering)
	defer cancel()
	for _, number := range id.loopNumbers() {
		// The kernel refuses to remove a device that anybody has open or has set up.
		_ = host.Poll(brief, func() (bool, error) {
			if servesAnother(number, id) {
				return true, nil
			}
			err := controlLoop(unix.LOOP_CTL_REMOVE, number)
			if err == nil {
				removeStaleFile(loopPath(number))
			}
			return !errors.Is(err, unix.EBUSY), nil
		})
	}
	return nil
}

func servesAnother(number int, id fileID) bool {
	device, file, err := inspectLoop(loopPath(number))
	if err != nil {
		return false
	}
	device.Close()
	return file != id
}

func controlLoop(request uint, number int) error {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer control.Close()
	return unix.IoctlSetInt(int(control.Fd()), request, number)
}

func (l loop) setAutoclear(on bool) error {
	status, err := unix.IoctlLoopGetStatus64(int(l.Fd()))
	if err == nil && on != (status.Flags&unix.LO_FLAGS_AUTOCLEAR != 0) {
		status.Flags ^= unix.LO_FLAGS_AUTOCLEAR
		err = unix.IoctlLoopSetStatus64(int(l.Fd()), status)
	}
	if err != nil {
		return fmt.Errorf("setting autoclear on %s: %w", l.Name(), err)
	}
	return nil
}

func (l loop) rereadSize() error {
	if err := unix.IoctlSetInt(int(l.Fd()), unix.LOOP_SET_CAPACITY, 0); err != nil {
		return fmt.Errorf("telling %s its new size: %w", l.Name(), err)
	}
	return nil
}
