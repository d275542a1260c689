// Package dir stores each volume as a directory on the node.
package dir

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

const (
	name    = "dir"
	dataDir = "data"
)

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name:    name,
		Summary: "A directory on the node, at native speed. Its size is enforced where the filesystem has project quotas",
		Reach:   backends.OwnNode,
		Options: backends.Options{
			{
				Name: "quota", Scope: backends.PoolScope, Default: "auto", Parse: parseQuota,
				Help: "Hold each new volume to its size: auto where the filesystem can; true to refuse to provision where it cannot; or false",
			},
			catalog.KeepFreeOption("0"),
			{
				Name: "overcommit", Scope: backends.PoolScope, Default: "false", Parse: backends.ParseBool,
				Help: "Accept a volume of any size while the disk has space beyond keepFree, as local-path does",
			},
			backends.ModeOption,

			backends.Refused("path", "each volume gets a directory of its own in the pool; set root in pool.yaml, or bring the files in with `stowage import`"),
			backends.Refused("type", "a volume is always a directory; for a file, a socket or a device, use a hostPath volume", "Directory", "DirectoryOrCreate"),
		},
		New: func(c backends.Config) (backends.Backend, error) {
			keepFree, err := catalog.ParseMargin(cmp.Or(c.Settings["keepFree"], "0"))
			return backend{catalog.New(name, c.Dir, removeTree), c.Settings["quota"], keepFree, c.Settings["overcommit"] == "true"}, err
		},
	}
}

var (
	_ backends.LabelUpdater  = backend{}
	_ backends.Grower        = backend{}
	_ backends.QuotaEnforcer = backend{}
	_ backends.UsageReporter = backend{}
	_ backends.Cleaner       = backend{}
	_ backends.NodeChecker   = backend{}
	_ backends.VolumeChecker = backend{}
)

type backend struct {
	catalog.Catalog
	quota      string
	keepFree   catalog.Margin
	overcommit bool
}

func (b backend) Create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	return b.Add(ctx, s, func(dir string, e *catalog.Entry) (err error) {
		data := filepath.Join(dir, dataDir)
		if err := cmp.Or(b.checkRoom(ctx, s.Size), os.Mkdir(data, 0o700)); err != nil {
			return err
		}
		e.Project, err = b.assignProject(data)
		return err
	})
}

func (b backend) Delete(ctx context.Context, key string) error {
	return b.Remove(ctx, key, func() error {
		if err := host.CheckUnmounted(b.Path(key, "")); err != nil {
			return err
		}
		return checkNoDetachedMount(b.Path(key, dataDir))
	})
}

func removeTree(ctx context.Context, dir string) error {
	if err := host.CheckUnmounted(dir); err != nil {
		return err
	}
	if err := freeProject(dir); err != nil {
		return err
	}
	return catalog.RemoveTree(ctx, dir)
}

func (b backend) Open(_ context.Context, v backends.Volume) (backends.Source, error) {
	data := b.Path(v.Key, dataDir)
	entry, err := b.Read(v.Key)
	if err = cmp.Or(err, checkData(data)); err != nil {
		return backends.Source{}, err
	}
	return backends.Source{Dir: data}, b.applyLimit(v.Key, entry)
}

func checkData(data string) error {
	err := host.CheckDir(data)
	if errors.Is(err, fs.ErrNotExist) {
		return backends.ErrConflict.Errorf("the volume's directory %s is missing; restore it, or remove the volume", data)
	}
	return err
}

func (backend) Close(context.Context, string) error { return nil }

func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	if size <= v.Size {
		return v, nil
	}
	if err := b.checkRoom(ctx, size-v.Size); err != nil {
		return v, err
	}
	// Raise the quota before recording the size. After a kill in between, the opposite order would leave a mounted
	// volume with its old limit.
	entry, err := b.Read(v.Key)
	if entry.Size = size; err == nil {
		err = b.applyLimit(v.Key, entry)
	}
	if err != nil {
		return v, err
	}
	return b.Resize(v, size)
}

// checkRoom refuses a size that does not fit in the pool's free space at this moment. It reserves nothing.
func (b backend) checkRoom(ctx context.Context, size int64) error {
	space, err := b.Space(ctx)
	if err == nil && size > max(space.Free, space.Largest) {
		return b.NoRoom(size, space, b.keepFree)
	}
	return err
}

func (b backend) Space(context.Context) (backends.Space, error) {
	space, _, err := host.FilesystemSpace(b.Dir)
	space.Free = max(space.Free-b.keepFree.Of(space.Total), 0)
	if b.overcommit && space.Free > 0 {
		space.Largest = backends.MaxSize
	}
	return space, err
}

// Used returns the usage that the volume's quota reports. Without a quota it walks the volume, as du does.
func (b backend) Used(ctx context.Context, v backends.Volume) (int64, error) {
	if entry, err := b.Read(v.Key); err == nil && b.isLimited(v.Key, entry) {
		quota, err := host.ProjectQuota(b.Dir, entry.Project)
		return quota.Used, err
	}
	const statBlockSize = 512
	var used int64
	linked := map[uint64]bool{}
	err := filepath.WalkDir(b.Path(v.Key, dataDir), func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return host.IgnoreMissing(err)
		}
		info, err := entry.Info()
		if err != nil {
			return host.IgnoreMissing(err)
		}
		if stat, ok := info.Sys().(*syscall.Stat_t); ok && !linked[stat.Ino] {
			used += stat.Blocks * statBlockSize
			if stat.Nlink > 1 {
				linked[stat.Ino] = true
			}
		}
		return ctx.Err()
	})
	return used, err
}
