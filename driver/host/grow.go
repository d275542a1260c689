package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"
)

// ErrOnlineGrowth means that the filesystem can grow only while unmounted.
var ErrOnlineGrowth = errors.New("the kernel refuses to grow this filesystem while it is mounted")

// GrowMounted makes the filesystem fill its device, through a writable mount at dir.
func GrowMounted(ctx context.Context, device *os.File, dir string) error {
	super, err := ReadSuperblock(device)
	if err != nil {
		return err
	}
	if super.FSType != "ext4" {
		return resize(ctx, device.Name(), dir)
	}

	// resize2fs would go through the device's first mount, which may be
	// read-only, and would not tell a refusal from a fault.
	const resizeFS = 0x40086610 // EXT4_IOC_RESIZE_FS
	size, err := device.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	top, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer top.Close()
	blocks := uint64(size / super.BlockSize)
	switch err := ioctl(top, resizeFS, &blocks); {
	case err == nil:
		return nil
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w (%s)", ErrOnlineGrowth, err.Error())
	default:
		return fmt.Errorf("growing the filesystem on %s: %w", device.Name(), err)
	}
}

// GrowUnmounted makes an unmounted ext4 fill its device.
func GrowUnmounted(ctx context.Context, device string) error {
	if err := CheckExt4(ctx, device); err != nil {
		return err
	}
	return resize(ctx, device, "")
}

func resize(ctx context.Context, device, dir string) error {
	runner := newLibraryRunner(ctx)
	resized, err := mountutils.NewResizeFs(runner).Resize(device, dir)
	if err != nil {
		return cmp.Or(runner.failure, err)
	}
	if !resized {
		return fmt.Errorf("blkid finds no filesystem to grow on %s", device)
	}
	return nil
}

// IsDeviceBusy reports whether a device is mounted, in any mount namespace,
// or held by a tool such as e2fsck.
func IsDeviceBusy(device string) (bool, error) {
	f, err := os.OpenFile(device, os.O_RDONLY|unix.O_EXCL, 0)
	if errors.Is(err, unix.EBUSY) {
		return true, nil
	}
	if err != nil {
		return false, err
	}
	return false, f.Close()
}
