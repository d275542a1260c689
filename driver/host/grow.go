package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// ErrOnlineGrowth means that the filesystem can grow only while unmounted.
var ErrOnlineGrowth = errors.New("the kernel refuses to grow this filesystem while it is mounted")

// GrowMounted grows a filesystem to fill its device, up to its [Superblock.GrowthLimit], through a writable mount at
// dir.
func GrowMounted(ctx context.Context, device *os.File, dir string) error {
	super, size, err := growthTarget(device, true)
	if err != nil {
		return err
	}
	if super.FSType != "ext4" {
		return growXFS(ctx, dir, size)
	}
	if super.fills(size) {
		return nil
	}
	// Use the ioctl directly. resize2fs would go through the device's first mount, which may be read-only, and its exit
	// status does not tell a refusal from a failure.
	const resizeFS = 0x40086610 // EXT4_IOC_RESIZE_FS
	blocks := uint64(size / super.BlockSize)
	err = Within(ctx, func() error { return ioctlAt(dir, resizeFS, &blocks) })
	switch {
	case err == nil:
		return checkGrown(device, size)
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w (%s)", ErrOnlineGrowth, err.Error())
	default:
		return fmt.Errorf("growing the filesystem on %s: %w", device.Name(), err)
	}
}

// growthTarget returns the size that the filesystem on a device is to have.
func growthTarget(device *os.File, mounted bool) (Superblock, int64, error) {
	super, err := ReadSuperblock(device)
	if err != nil {
		return super, 0, err
	}
	if super.FSType == "" {
		return super, 0, fmt.Errorf("there is no filesystem to grow on %s", device.Name())
	}
	size, err := device.Seek(0, io.SeekEnd)
	return super, min(size, super.GrowthLimit(mounted)), err
}

func growXFS(ctx context.Context, dir string, size int64) error {
	if _, err := (Command{Name: "xfs_growfs", Args: []string{"-d", dir}}).Run(ctx); err != nil {
		return err
	}
	// Ask the kernel for the new size, because the superblock on the device lags behind while it is mounted.
	const getGeometry = 0x80705864 // XFS_IOC_FSGEOMETRY_V1
	var geometry struct {
		blockSize uint32
		_         [7]uint32
		blocks    uint64
		_         [72]byte
	}
	if err := ioctlAt(dir, getGeometry, &geometry); err != nil {
		return fmt.Errorf("measuring the filesystem at %s: %w", dir, err)
	}
	const smallestGroup = 64 // in blocks; xfs leaves a shorter remainder unused
	if has := int64(geometry.blocks) * int64(geometry.blockSize); size-has > smallestGroup*int64(geometry.blockSize) {
		return errNotGrown(has, size)
	}
	return nil
}

// checkGrown reads the superblock to verify that an ext4 has really grown.
func checkGrown(device *os.File, size int64) error {
	super, err := ReadSuperblock(device)
	if err == nil && (super.FSType != "ext4" || !super.fills(size)) {
		return errNotGrown(super.Size, size)
	}
	return err
}

func errNotGrown(has, want int64) error {
	return fmt.Errorf("the growth reported success, but the filesystem has %s and not %s; check the node's resize2fs and xfs_growfs",
		backends.FormatSize(has), backends.FormatSize(want))
}

// GrowUnmounted grows an unmounted ext4 to fill its device, up to its [Superblock.GrowthLimit].
func GrowUnmounted(ctx context.Context, device string) error {
	f, err := os.Open(device)
	if err != nil {
		return err
	}
	defer f.Close()
	begun := false
	err = ResizeExt4(ctx, f, func(Superblock) error {
		begun = true
		return nil
	})
	if err != nil && begun {
		err = errors.Join(err, RepairResize(ctx, f))
	}
	return err
}

// ResizeExt4 is GrowUnmounted for a caller that must recover from being killed. It calls begin after e2fsck has found
// the filesystem clean, and before anything is written. If it fails or is killed after that, RepairResize must run
// before the next mount.
func ResizeExt4(ctx context.Context, device *os.File, begin func(Superblock) error) error {
	super, size, err := growthTarget(device, false)
	if err != nil || super.fills(size) {
		return err
	}
	// Check without repairing. A failed repair could mark the filesystem as damaged, and then its pod could not mount
	// it.
	if _, err := (Command{Name: "e2fsck", Args: []string{"-f", "-n", device.Name()}}).Run(ctx); err != nil {
		return fmt.Errorf("the filesystem is grown only if e2fsck finds it sound: %w", err)
	}
	if err := begin(super); err != nil {
		return err
	}
	// Without -f, resize2fs demands a recent check that is recorded in the superblock, which e2fsck -n does not do.
	resize := Command{Name: "resize2fs", Args: []string{"-f", device.Name(), strconv.FormatInt(size/1024, 10) + "K"}, Env: []string{atomicSuperblockEnv}}
	if _, err := resize.Run(ctx); err != nil {
		return err
	}
	return checkGrown(device, size)
}

// RepairResize repairs an ext4 after an interrupted ResizeExt4, and leaves it at either its old size or its new one. It
// accepts everything that e2fsck proposes. That is safe only because the filesystem was clean before, and the resize
// moved no file data.
func RepairResize(ctx context.Context, device *os.File) error {
	// A resize2fs that has just been killed may still hold the device.
	shortCtx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	// If the device stays busy, e2fsck reports that.
	_ = Poll(shortCtx, func() (bool, error) {
		busy, err := IsDeviceBusy(device.Name())
		return !busy, err
	})
	// resize2fs sets the superblock's error flag before its first change and clears it with its last, so without the
	// flag there is nothing to repair.
	if super, err := ReadSuperblock(device); err != nil || !super.HasErrors {
		return err
	}
	return repairExt4(ctx, device.Name(), "-y")
}
