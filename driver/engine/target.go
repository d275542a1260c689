package engine

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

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
func (e *Engine) checkTarget(ctx context.Context, dir, key string) (string, error) {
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
	case !info.IsDir():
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
func commit(staging, dir string, readOnly bool) error {
	mounted, err := host.IsMountPoint(dir)
	if err != nil {
		return err
	}
	if mounted {
		return checkRepeat(staging, dir, readOnly)
	}
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	return host.Publish(staging, dir, readOnly)
}

func checkRepeat(staging, dir string, readOnly bool) error {
	ours, err := os.Stat(staging)
	if err != nil {
		return err
	}
	if there, err := os.Stat(dir); err != nil || !os.SameFile(ours, there) {
		return occupied(dir)
	}
	if isReadOnly, err := host.IsReadOnly(dir); isReadOnly == readOnly || err != nil {
		return err
	}
	other := map[bool]string{true: "writable", false: "read-only"}[readOnly]
	return backends.ErrConflict.Errorf("the volume is already mounted %s at %s; unmount it first", other, dir)
}
