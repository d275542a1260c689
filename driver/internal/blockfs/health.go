// Package blockfs inspects a volume's filesystem through the kernel and the raw device: whether it is working, and
// whether it has ever been used.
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

// frozenTimeout is how long a write may block before the filesystem counts as frozen.
const frozenTimeout = 2 * time.Second

// CheckRunning fails if the kernel has shut down the filesystem at dir, as it does after an I/O error.
func CheckRunning(dir string) error {
	// Read an attribute, because stat and statfs still succeed on an ext4 that is shut down.
	if _, err := unix.Getxattr(dir, "trusted.stowage", nil); errors.Is(err, unix.EIO) {
		return fmt.Errorf("the kernel has shut its filesystem down: %w", err)
	}
	return nil
}

// IsFrozen reports whether writes to the filesystem mounted at dir block. It writes nothing. If the filesystem is
// frozen, one thread stays blocked until it is thawed.
func IsFrozen(ctx context.Context, dir string) (bool, error) {
	// Use a private copy of the mount, so that a blocked thread does not keep the real one busy.
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return false, &os.PathError{Op: "open_tree", Path: dir, Err: err}
	}
	// Closing waits for the kernel, and on a busy node for long enough to pass for a freeze, so it is not timed.
	defer unix.Close(tree)
	shortCtx, cancel := context.WithTimeout(ctx, frozenTimeout)
	defer cancel()
	err = host.Within(shortCtx, func() error {
		// The kernel waits for write access before it rejects this name as too long.
		_ = unix.Unlinkat(tree, strings.Repeat("x", unix.NAME_MAX+1), unix.AT_REMOVEDIR)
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
