// Package dir stores each volume as a directory on the node.
package dir

import (
	"context"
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
		Summary: "A directory on the node, at native speed. Its size is recorded but not enforced",
		Reach:   backends.OwnNode,
		Options: backends.Options{backends.ModeOption},
		New: func(c backends.Config) (backends.Backend, error) {
			return backend{catalog.New(name, c.Dir, removeTree)}, nil
		},
	}
}

type backend struct{ catalog.Catalog }

func (b backend) Create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	return b.Add(ctx, s, func(dir string, _ *catalog.Entry) error {
		if err := b.checkRoom(ctx, s.Size); err != nil {
			return err
		}
		return os.Mkdir(filepath.Join(dir, dataDir), 0o700)
	})
}

func (b backend) Delete(ctx context.Context, key string) error {
	return b.Remove(ctx, key, func() error { return host.CheckUnmounted(b.Path(key, "")) })
}

// removeTree relies on RemoveAll never following a link.
func removeTree(dir string) error {
	if err := host.CheckUnmounted(dir); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

func (b backend) Open(_ context.Context, v backends.Volume) (backends.Source, error) {
	data := b.Path(v.Key, dataDir)
	return backends.Source{Dir: data}, host.CheckDir(data)
}

func (backend) Close(context.Context, string) error { return nil }

func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	if size <= v.Size {
		return v, nil
	}
	if err := b.checkRoom(ctx, size-v.Size); err != nil {
		return v, err
	}
	return b.Resize(v, size)
}

// checkRoom refuses what could not fit even now. It reserves nothing.
func (b backend) checkRoom(ctx context.Context, size int64) error {
	space, err := b.Space(ctx)
	if err == nil && size > space.Free {
		return backends.ErrNoSpace.Errorf("%s is needed, but %s has only %s free; free some space or ask for less",
			backends.FormatSize(size), b.Dir, backends.FormatSize(space.Free))
	}
	return err
}

func (b backend) Space(context.Context) (backends.Space, error) {
	space, _, err := host.FilesystemSpace(b.Dir)
	return space, err
}

// Used walks the volume, as du does.
func (b backend) Used(ctx context.Context, v backends.Volume) (int64, error) {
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
