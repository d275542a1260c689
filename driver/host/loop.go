package host

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const (
	firstLoopNumber = 1 << 10
	loopNumberLimit = 1 << 14 // the kernel's limit where loop.max_part is 63

	// Lingering is how long udev may keep a device open after we have let go.
	Lingering = 2 * time.Second
)

// ErrNoLoop means that a loop device does not exist, or has no file.
var ErrNoLoop = errors.New("there is no such loop device")

// Loop is an open loop device.
type Loop struct{ *os.File }

// LoopNumbers are the few that a file's loop device can have. They follow from
// the file's identity, so the device is found without a record or a scan, even
// after a kill, and it never has one of the low numbers that other programs use.
type LoopNumbers [8]int

// LoopNumbersFor takes what identifies a file, such as its device and inode.
func LoopNumbersFor(device, inode uint64) (numbers LoopNumbers) {
	sum := sha256.Sum256(fmt.Append(nil, device, inode))
	for i := range numbers {
		numbers[i] = firstLoopNumber + int(binary.BigEndian.Uint32(sum[4*i:])%(loopNumberLimit-firstLoopNumber))
	}
	return numbers
}

func loopPath(number int) string { return "/dev/loop" + strconv.Itoa(number) }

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

func isDeviceGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENXIO) || errors.Is(err, unix.ENODEV)
}

// Find opens the first of the devices that matches, or returns ErrNoLoop.
func (numbers LoopNumbers) Find(matches func(*unix.LoopInfo64) bool) (Loop, error) {
	for _, number := range numbers {
		device, status, err := OpenLoop(loopPath(number))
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
func (numbers LoopNumbers) Configure(config *unix.LoopConfig) (_ Loop, err error) {
	for _, number := range numbers {
		if err = controlLoop(unix.LOOP_CTL_ADD, number); err != nil && !errors.Is(err, unix.EEXIST) {
			continue
		}
		var f *os.File
		if f, err = openDevice(loopPath(number)); err != nil {
			continue
		}
		if err = unix.IoctlLoopConfigure(int(f.Fd()), config); err == nil {
			return Loop{f}, nil
		}
		f.Close()
	}
	return Loop{}, backends.ErrUnavailable.Errorf("cannot set up a loop device; check that `modprobe loop` works, and that /dev is writable and has loop-control: %w", err)
}

// Remove takes the devices that have no file out of the kernel. It waits a little for one that matches to clear itself.
func (numbers LoopNumbers) Remove(ctx context.Context, matches func(*unix.LoopInfo64) bool) {
	brief, cancel := context.WithTimeout(ctx, Lingering)
	defer cancel()
	for _, number := range numbers {
		// The kernel refuses to remove a device that anybody has open or has set up.
		_ = Poll(brief, func() (bool, error) {
			if device, status, err := OpenLoop(loopPath(number)); err == nil {
				if device.Close(); !matches(status) {
					return true, nil
				}
			}
			err := controlLoop(unix.LOOP_CTL_REMOVE, number)
			if err == nil {
				removeStaleFile(loopPath(number))
			}
			return !errors.Is(err, unix.EBUSY), nil
		})
	}
}

func controlLoop(request uint, number int) error {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer control.Close()
	return unix.IoctlSetInt(int(control.Fd()), request, number)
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
