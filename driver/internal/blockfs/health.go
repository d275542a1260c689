// Package blockfs asks the kernel and the device about a volume's filesystem:
// whether it works, and whether it has ever been used.
package blockfs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
)

// frozenPatience is how long a write may wait before the filesystem counts as frozen.
const frozenPatience = 2 * time.Second

// CheckRunning fails if the kernel has shut down the filesystem at dir, as it does after an I/O error.
func CheckRunning(dir string) error {
	// On ext4, stat and statfs would still succeed.
	if _, err := unix.Getxattr(dir, "trusted.stowage", nil); errors.Is(err, unix.EIO) {
		return fmt.Errorf("the kernel has shut its filesystem down: %w", err)
	}
	return nil
}

// IsFrozen reports whether writes to the filesystem mounted at dir have to wait.
// It writes nothing. If they do, it leaves a thread waiting until the thaw.
func IsFrozen(ctx context.Context, dir string) (bool, error) {
	// A private copy of the mount, so that the waiting thread does not keep the real one busy.
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return false, &os.PathError{Op: "open_tree", Path: dir, Err: err}
	}
	brief, cancel := context.WithTimeout(ctx, frozenPatience)
	defer cancel()
	err = host.Within(brief, func() error {
		// The kernel waits for the thaw before it finds that no file can have this name.
		_ = unix.Unlinkat(tree, strings.Repeat("x", unix.NAME_MAX+1), unix.AT_REMOVEDIR)
		_ = unix.Close(tree)
		return nil
	})
	return err != nil && ctx.Err() == nil, ctx.Err()
}

// IsReadOnly reports whether the kernel refuses writes to a device.
func IsReadOnly(device *os.File) (bool, error) {
	flag, err := unix.IoctlGetUint32(int(device.Fd()), unix.BLKROGET)
	return flag != 0, os.NewSyscallError("BLKROGET", err)
}

// SetReadOnly makes the kernel refuse, or again allow, writes to a device.
func SetReadOnly(device *os.File, readOnly bool) error {
	return os.NewSyscallError("BLKROSET", unix.IoctlSetPointerInt(int(device.Fd()), unix.BLKROSET, map[bool]int{true: 1}[readOnly]))
}
