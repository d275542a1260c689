package host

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
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const (
	firstLoopNumber = 1 << 10
	loopNumberLimit = 1 << 14 // the kernel's limit where loop.max_part is 63

	// Lingering is how long udev may keep a device open, to probe it, after Stowage has closed it.
	Lingering = 2 * time.Second
)

// ErrNoLoop means that a loop device does not exist, or has no file.
var ErrNoLoop = errors.New("there is no such loop device")

// Loop is an open loop device.
type Loop struct{ *os.File }

// LoopNumber is the N of /dev/loopN.
type LoopNumber int

// Path returns the device's file.
func (n LoopNumber) Path() string { return "/dev/loop" + strconv.Itoa(int(n)) }

// LoopNumbers are the numbers that one file's loop device may have, in order of preference.
// They are a hash of the file's identity, so its device is found without a record or a scan,
// even after a kill. They avoid the low numbers that other programs use.
type LoopNumbers [8]LoopNumber

// LoopNumbersFor returns the numbers of the file with this device and inode. The result
// must never change, because other versions of the driver look for the same devices.
func LoopNumbersFor(device, inode uint64) (numbers LoopNumbers) {
	sum := sha256.Sum256(fmt.Append(nil, device, inode))
	for i := range numbers {
		numbers[i] = firstLoopNumber + LoopNumber(binary.BigEndian.Uint32(sum[4*i:])%(loopNumberLimit-firstLoopNumber))
	}
	return numbers
}

// OpenLoop opens a device and describes its file, or returns ErrNoLoop.
func OpenLoop(path string) (Loop, *unix.LoopInfo64, error) {
	f, err := os.Open(path)
	if err == nil {
		var status *unix.LoopInfo64
		if status, err = unix.IoctlLoopGetStatus64(int(f.Fd())); err == nil {
			return Loop{f}, status, nil
		}
		f.Close()
	}
	if isDeviceGone(err) {
		err = ErrNoLoop
	}
	return Loop{}, nil, err
}

// LoopFiles yields each loop device that is set up, and the path of its file. It opens neither, so a dead server cannot
// hang it. If a device was set up in another container, such as the agent's, the path starts with that container's
// mount of the node.
func LoopFiles(yield func(device, file string) bool) {
	attributes, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, attribute := range attributes {
		text, err := os.ReadFile(attribute)
		if err != nil {
			continue // the device has just been detached
		}
		if !yield("/dev/"+filepath.Base(filepath.Dir(filepath.Dir(attribute))), strings.TrimSuffix(string(text), "\n")) {
			return
		}
	}
}

func isDeviceGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENXIO) || errors.Is(err, unix.ENODEV)
}

// Find opens the first of the devices that matches, or returns ErrNoLoop.
func (numbers LoopNumbers) Find(matches func(*unix.LoopInfo64) bool) (Loop, error) {
	for _, number := range numbers {
		device, status, err := OpenLoop(number.Path())
		if errors.Is(err, ErrNoLoop) {
			continue
		}
		if err != nil || matches(status) {
			return device, err
		}
		device.Close()
	}
	return Loop{}, ErrNoLoop
}

// Configure sets up the first of the devices that is free.
func (numbers LoopNumbers) Configure(config *unix.LoopConfig) (device Loop, err error) {
	for _, number := range numbers {
		if device, err = number.Configure(config); err == nil {
			return device, nil
		}
	}
	return Loop{}, backends.ErrUnavailable.Errorf("cannot set up a loop device; check that `modprobe loop` works, and that /dev is writable and has loop-control: %w", err)
}

// Configure adds the device to the kernel if need be, and gives it a file. It fails if the device has one.
func (n LoopNumber) Configure(config *unix.LoopConfig) (Loop, error) {
	if err := controlLoop(unix.LOOP_CTL_ADD, n); err != nil && !errors.Is(err, unix.EEXIST) {
		return Loop{}, err
	}
	f, err := openDevice(n.Path())
	if err != nil {
		return Loop{}, err
	}
	if err := unix.IoctlLoopConfigure(int(f.Fd()), config); err != nil {
		f.Close()
		return Loop{}, err
	}
	return Loop{f}, nil
}

// IsUnbound reports whether the kernel has the device, and the device has no file.
func (n LoopNumber) IsUnbound() bool {
	if _, err := os.Lstat(sysDir(n.Path())); err != nil {
		return false
	}
	_, err := os.Lstat(sysDir(n.Path()) + "/loop")
	return errors.Is(err, fs.ErrNotExist)
}

// Detach makes the device let go of its file, if that matches. While another
// process has the device open, the kernel puts this off until it is closed.
func (n LoopNumber) Detach(matches func(*unix.LoopInfo64) bool) error {
	// This makes the device's file, which a container's /dev may lack. The second descriptor
	// also makes the kernel detach at the last close, which since Linux 5.19 does not freeze the queue.
	extra, err := openDevice(n.Path())
	if isDeviceGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer extra.Close()
	device, status, err := OpenLoop(n.Path())
	if errors.Is(err, ErrNoLoop) {
		return nil
	} else if err != nil {
		return err
	}
	defer device.Close()
	if !matches(status) {
		return nil
	}
	if err := unix.IoctlSetInt(int(device.Fd()), unix.LOOP_CLR_FD, 0); err != nil {
		return fmt.Errorf("detaching %s: %w", device.Name(), err)
	}
	return nil
}

// Remove is [LoopNumber.Remove] for each device. Those that it cannot remove stay.
func (numbers LoopNumbers) Remove(ctx context.Context, matches func(*unix.LoopInfo64) bool) {
	shortCtx, cancel := context.WithTimeout(ctx, Lingering)
	defer cancel()
	for _, number := range numbers {
		_ = number.Remove(shortCtx, matches)
	}
}

// Remove takes the device out of the kernel if it has no file. If it has one
// that matches, Remove waits, until ctx ends, for the device to let go of it.
func (n LoopNumber) Remove(ctx context.Context, matches func(*unix.LoopInfo64) bool) error {
	return Poll(ctx, func() (bool, error) {
		if device, status, err := OpenLoop(n.Path()); err == nil {
			if device.Close(); !matches(status) {
				return true, nil
			}
		}
		switch err := controlLoop(unix.LOOP_CTL_REMOVE, n); {
		case err == nil:
			removeStaleFile(n.Path())
		case errors.Is(err, unix.EBUSY): // it has a file, or somebody has it open
			return false, nil
		case !isDeviceGone(err):
			return false, err
		}
		return true, nil
	})
}

func controlLoop(request uint, number LoopNumber) error {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer control.Close()
	return unix.IoctlSetInt(int(control.Fd()), request, int(number))
}

// SetAutoclear says whether the device is to let go of its file once it is neither open nor mounted.
func (l Loop) SetAutoclear(on bool) error {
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

// RereadSize gives the device the size that its file has now.
func (l Loop) RereadSize() error {
	if err := unix.IoctlSetInt(int(l.Fd()), unix.LOOP_SET_CAPACITY, 0); err != nil {
		return fmt.Errorf("telling %s its new size: %w", l.Name(), err)
	}
	return nil
}
