package engine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"stowage/backends"
	"stowage/driver/host"
)

// Stats is one mount as the kernel sees it now.
type Stats struct {
	// Name is the volume's full name.
	Name            string
	Block, ReadOnly bool

	// These are nil if they are not known, or would describe the node's own disk and not the volume. A raw block volume
	// has only Total.
	Total, Used, Free *int64
	Inodes            *backends.Inodes

	// Problem says what is wrong with the mount, and what to do about that.
	Problem string
}

// Stats measures and checks the mount at dir. It takes no lock, and does not ask the storage for the volume.
func (e *Engine) Stats(ctx context.Context, dir string) (s Stats, err error) {
	key, r, err := e.mountedAt(ctx, dir)
	if err != nil {
		return s, err
	}
	s = Stats{Name: r.Volume, Block: r.Block}
	if remedy, err := e.checkMount(ctx, key, r); err != nil {
		s.Problem = fmt.Sprintf("%v; %s", err, remedy)
		return s, ctx.Err()
	}
	if s.ReadOnly, err = r.isReadOnly(); err != nil {
		return s, err
	}
	if r.Block {
		size, err := host.DeviceSize(r.Dir)
		s.Total = &size
		return s, err
	}
	if !e.pool.EnforcesSize(key) {
		return s, nil
	}
	space, used, err := host.FilesystemSpace(r.Dir)
	if s.Total, s.Used, s.Free = &space.Total, &used, &space.Free; e.pool.Kind.Block {
		s.Inodes = inodesAt(r.Dir)
	}
	return s, err
}

// mountedAt returns the key and the record of the volume that is mounted at dir, or ErrNotFound if none of the pool's
// is.
func (e *Engine) mountedAt(ctx context.Context, dir string) (key string, r record, err error) {
	if dir, err = resolveTarget(dir); err != nil {
		return "", r, err
	}
	if _, err := e.checkDiskIdentity(ctx); err != nil {
		return "", r, err
	}
	mounted := false
	if key, err = e.keyAtTarget(targetID(dir)); key != "" {
		if err = host.ReadDocument(e.path(recordsDir, key, targetID(dir)), &r); err == nil {
			mounted, err = host.IsMountPoint(dir)
		}
	}
	if !mounted && (err == nil || errors.Is(err, fs.ErrNotExist)) {
		err = backends.ErrNotFound.Errorf("pool %q has no volume mounted at %s; `stowage ls` shows its mounts", e.pool.Name, dir)
	}
	return key, r, err
}

func (e *Engine) checkMount(ctx context.Context, key string, r record) (remedy string, err error) {
	if r.Block {
		return deviceRemedy, e.checkDeviceAt(ctx, key, r.Dir)
	}
	_, err = host.Probe(ctx, r.Dir)
	if !e.pool.Kind.Block {
		return deadClientRemedy, asDeadClient(err)
	}
	mounts, _ := mountsByDir() // without the mount table, some checks are skipped
	return e.checkMountedFilesystem(ctx, r.Dir, mounts[r.Dir], err)
}
