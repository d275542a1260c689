package engine

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// resolveTarget returns the canonical path of a mount directory, so that Unmount finds the record that Mount wrote. It
// resolves only the parent, because a stat of the directory itself would hang if its server is dead.
func resolveTarget(dir string) (string, error) {
	if dir == "" {
		return "", backends.ErrInvalid.Errorf("the directory is empty text; give a path, such as /mnt/data")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return filepath.Join(host.FollowLinks(filepath.Dir(dir)), filepath.Base(dir)), nil
}

// checkTarget checks that the volume with this key may be mounted at dir, and returns the canonical path.
func (e *Engine) checkTarget(ctx context.Context, dir, key string, isBlock bool) (string, error) {
	dir, err := resolveTarget(dir)
	if err != nil {
		return "", err
	}
	if own := host.FollowLinks(e.pool.Dir()); host.Contains(own, dir) || host.Contains(dir, own) || host.Contains(dir, e.pool.Dir()) {
		return "", backends.ErrInvalid.Errorf("%s is inside the pool's own directory %s, or above it; mount somewhere else", dir, e.pool.Dir())
	}
	switch info, err := os.Lstat(dir); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return "", backends.ErrInvalid.Errorf("cannot mount there: %w", err)
	case info.Mode().Type() == fs.ModeDevice:
		// A device file is acceptable only as an existing mount of a raw block volume, when a call is retried.
		if mounted, err := host.IsMountPoint(dir); !mounted || !isBlock {
			return "", cmp.Or(err, backends.ErrConflict.Errorf("%s is a device already; unmount it first, or use another path", dir))
		}
	case isBlock && !isEmptyFile(info):
		return "", backends.ErrInvalid.Errorf("a raw block volume appears in the place of a file, and %s is not an empty one; give a path that does not exist", dir)
	case !isBlock && !info.IsDir():
		return "", backends.ErrInvalid.Errorf("%s is a file or a symbolic link; give a directory", dir)
	}
	return dir, e.clearStaleTarget(ctx, targetID(dir), key)
}

// clearStaleTarget removes the record and the link that another volume has for a target, unless that volume is really
// mounted there.
func (e *Engine) clearStaleTarget(ctx context.Context, id, key string) error {
	owner, err := e.keyAtTarget(id)
	if owner == "" || owner == key {
		return err
	}
	return e.withLockAndRelease(ctx, owner, func(_ context.Context, lv *lockedVolume) error {
		lv.removeDanglingTarget(id)
		return nil
	})
}

// recordTarget writes the record for a mount that is about to be made. It refuses a directory at which something else
// is mounted.
func (lv *lockedVolume) recordTarget(r record) error {
	mounted, err := host.IsMountPoint(r.Dir)
	if err != nil {
		return err
	}
	if mounted && !host.MayExist(lv.path(recordsDir, lv.key, targetID(r.Dir))) {
		return errTargetOccupied(r.Dir)
	}
	return lv.writeRecord(r)
}

// publish bind-mounts the work mount at dir, unless the volume is already mounted there. This is the step that commits
// a mount.
func publish(workDir, dir string, flags uintptr) error {
	mounted, err := host.IsMountPoint(dir)
	if err != nil {
		return err
	}
	if mounted {
		return checkExistingMount(workDir, dir, flags)
	}
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	return host.PublishWith(workDir, dir, flags)
}

// checkExistingMount makes a repeated mount succeed, if dir already has this volume with the same flags.
func checkExistingMount(workDir, dir string, flags uintptr) error {
	ours, err := os.Stat(workDir)
	if err != nil {
		return err
	}
	if there, err := os.Stat(dir); err != nil || !os.SameFile(ours, there) {
		return errTargetOccupied(dir)
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	// For these flags, statfs's ST_ constants have the same values as mount's MS_ constants.
	has := uintptr(stat.Flags)
	if (flags^has)&unix.MS_RDONLY != 0 {
		return errReadOnlyMismatch(dir, flags&unix.MS_RDONLY != 0)
	}
	if flags&^has&(unix.MS_NOEXEC|unix.MS_NOATIME|unix.MS_NODIRATIME) != 0 {
		return backends.ErrConflict.Errorf("the volume is already mounted at %s with other mountOptions; unmount it first", dir)
	}
	return nil
}

func errReadOnlyMismatch(dir string, readOnly bool) error {
	other := map[bool]string{true: "writable", false: "read-only"}[readOnly]
	return backends.ErrConflict.Errorf("the volume is already mounted %s at %s; unmount it first", other, dir)
}
