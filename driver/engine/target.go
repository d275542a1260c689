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

// resolve gives a directory one spelling, so that Unmount finds what Mount
// recorded. It does not look at the directory itself, whose server may be dead.
func resolve(dir string) (string, error) {
	if dir == "" {
		return "", backends.ErrInvalid.Errorf("the directory is empty text; give a path, such as /mnt/data")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return filepath.Join(host.FollowLinks(filepath.Dir(dir)), filepath.Base(dir)), nil
}

// checkTarget returns the resolved directory, if the volume with this key may
// be mounted there.
func (e *Engine) checkTarget(ctx context.Context, dir, key string, isBlock bool) (string, error) {
	dir, err := resolve(dir)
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
		// As it is when a raw block volume is mounted there.
		if mounted, err := host.IsMountPoint(dir); !mounted || !isBlock {
			return "", cmp.Or(err, backends.ErrConflict.Errorf("%s is a device already; unmount it first, or use another path", dir))
		}
	case isBlock && !isEmptyFile(info):
		return "", backends.ErrInvalid.Errorf("a raw block volume appears in the place of a file, and %s is not an empty one; give a path that does not exist", dir)
	case !isBlock && !info.IsDir():
		return "", backends.ErrInvalid.Errorf("%s is a file or a symbolic link; give a directory", dir)
	}
	return dir, e.evict(ctx, targetID(dir), key)
}

// evict clears another volume's claim to a target, unless it is mounted there.
func (e *Engine) evict(ctx context.Context, id, key string) error {
	holder, err := e.holderOf(id)
	if holder == "" || holder == key {
		return err
	}
	return e.change(ctx, holder, func(_ context.Context, h *held) error {
		h.dropDanglingTarget(id)
		return nil
	})
}

// claimTarget records the mount that is about to be made.
func (h *held) claimTarget(r record) error {
	mounted, err := host.IsMountPoint(r.Dir)
	if err != nil {
		return err
	}
	if mounted && !exists(h.path(recordsDir, h.key, targetID(r.Dir))) {
		return occupied(r.Dir)
	}
	return h.writeRecord(r)
}

// commit makes the staged volume appear at dir, unless it is there already.
func commit(staging, dir string, flags uintptr) error {
	mounted, err := host.IsMountPoint(dir)
	if err != nil {
		return err
	}
	if mounted {
		return checkRepeat(staging, dir, flags)
	}
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	return host.PublishWith(staging, dir, flags)
}

func checkRepeat(staging, dir string, flags uintptr) error {
	ours, err := os.Stat(staging)
	if err != nil {
		return err
	}
	if there, err := os.Stat(dir); err != nil || !os.SameFile(ours, there) {
		return occupied(dir)
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	// statfs has the same values for these flags as mount.
	has := uintptr(stat.Flags)
	if (flags^has)&unix.MS_RDONLY != 0 {
		return mountedOtherwise(dir, flags&unix.MS_RDONLY != 0)
	}
	if flags&^has&(unix.MS_NOEXEC|unix.MS_NOATIME|unix.MS_NODIRATIME) != 0 {
		return backends.ErrConflict.Errorf("the volume is already mounted at %s with other mountOptions; unmount it first", dir)
	}
	return nil
}

func mountedOtherwise(dir string, readOnly bool) error {
	other := map[bool]string{true: "writable", false: "read-only"}[readOnly]
	return backends.ErrConflict.Errorf("the volume is already mounted %s at %s; unmount it first", other, dir)
}
