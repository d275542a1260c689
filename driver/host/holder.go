package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// holderPrefix starts the backing file name that is stored in a holder's loop device, by which it is recognised.
const holderPrefix = "stowage-holder:"

// Holder is a read-only loop device that is stacked on a raw block volume's device to keep it open.
//
// A mounted filesystem keeps its device open, but a bind mount of a device file does not. Without the holder, the
// device could vanish and its number be reused, and the pod's bind mount would then lead to another volume. Read-only
// mounts are given the holder instead of the device, because a read-only bind mount does not prevent writes through a
// device file.
type Holder struct {
	// Device and Path are the number and the device file of the device that is held.
	Device uint64 `json:"device"`
	Path   string `json:"path"`

	// ID distinguishes the volume from another that gets the same device number after a reboot. It has up to 48 bytes.
	ID string `json:"id"`
}

// HolderFor describes a device's holder, which need not exist.
func HolderFor(device *os.File, id string) (h Holder, err error) {
	if h.Path, err = filepath.EvalSymlinks(device.Name()); err != nil {
		return h, err
	}
	h.ID = id
	h.Device, err = DeviceAt(h.Path)
	return h, err
}

func (h Holder) numbers() LoopNumbers { return LoopNumbersFor(h.Device, 0) }

// matches reports whether a loop device is this holder. If h has no ID, any holder of the device matches.
func (h Holder) matches(status *unix.LoopInfo64) bool {
	return status.Rdevice == h.Device && strings.HasPrefix(unix.ByteSliceToString(status.File_name[:]), holderPrefix+h.ID)
}

// Open opens the holder's loop device. It returns ErrNoLoop if the holder does not exist.
func (h Holder) Open() (Loop, error) { return h.numbers().Find(h.matches) }

// Exists reports whether the kernel has the holder's loop device.
func (h Holder) Exists() (bool, error) {
	loop, err := h.Open()
	if errors.Is(err, ErrNoLoop) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	return true, loop.Close()
}

// Hold opens the holder, and first creates it if necessary. The holder stays until Release is called.
func (h Holder) Hold() (Loop, error) {
	loop, err := h.Open()
	if err == nil {
		// An interrupted Release may have set autoclear.
		if err = loop.SetAutoclear(false); err != nil {
			loop.Close()
		}
	}
	if !errors.Is(err, ErrNoLoop) {
		return loop, err
	}
	device, err := os.Open(h.Path)
	if err != nil {
		return loop, err
	}
	defer device.Close()
	sectorSize, err := unix.IoctlGetUint32(int(device.Fd()), unix.BLKSSZGET)
	if err != nil {
		return loop, &os.PathError{Op: "BLKSSZGET", Path: h.Path, Err: err}
	}
	config := unix.LoopConfig{Fd: uint32(device.Fd()), Size: sectorSize}
	config.Info.Flags = unix.LO_FLAGS_READ_ONLY | unix.LO_FLAGS_DIRECT_IO
	copy(config.Info.File_name[:unix.LO_NAME_SIZE-1], holderPrefix+h.ID)
	return h.numbers().Configure(&config)
}

// Flush writes out the device's cached data, in the kernel and in the storage.
func (h Holder) Flush() error {
	// If the holder is gone, the device file may now lead to another volume.
	if exists, err := h.Exists(); !exists {
		return err
	}
	return Sync(h.Path)
}

// Release removes the holder. It returns ErrInUse while anything could still reach the volume through a device file
// that was published.
func (h Holder) Release(ctx context.Context) error {
	nodes, err := h.nodes()
	if errors.Is(err, ErrNoLoop) {
		// A killed call may have added a loop device without configuring it.
		h.numbers().Remove(ctx, h.matches)
		return nil
	} else if err != nil {
		return err
	}
	if err := nodes.checkUnused(); err != nil {
		return err
	}
	loop, err := h.Open()
	if err != nil {
		return err
	}
	if err := errors.Join(loop.SetAutoclear(true), loop.Close()); err != nil {
		return err
	}
	h.numbers().Remove(ctx, h.matches)
	if exists, err := h.Exists(); !exists {
		return err
	}
	return backends.ErrInUse.Errorf("%[1]s is still open; `fuser -v %[1]s` lists the processes", loop.Name())
}

// Check fails unless the device file that is bind-mounted at path still leads to the volume, and the volume can be
// read.
func (h Holder) Check(ctx context.Context, path string) error {
	nodes, err := h.nodes()
	if err != nil && !errors.Is(err, ErrNoLoop) {
		return err
	}
	number, err := DeviceAt(path)
	if err != nil {
		return err
	}
	if !nodes.has(number) {
		return errors.New("its loop device has been detached, so this node may lead to another device")
	}
	return withProbeTimeout(ctx, func() error { return ProbeDevice(h.Path) })
}

// DeviceAt returns the number of the block device at path.
func DeviceAt(path string) (uint64, error) {
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return 0, &os.PathError{Op: "stat", Path: path, Err: err}
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFBLK {
		return 0, fmt.Errorf("%s is not a block device", path)
	}
	return stat.Rdev, nil
}
