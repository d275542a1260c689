// Package glusterfs stores each volume as a directory, under a quota, in one
// GlusterFS volume. To keep the two apart, that is called the share here:
//
//	POOL/volumes/...   a catalogue, with each volume's files in data/
//	POOL/gids/GID      a link to the key of the volume that has this group
//	POOL/id            a link to the pool's identity
//	POOL/lock          locked, one byte for each volume, by nodes that change one
package glusterfs

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

const (
	name    = "glusterfs"
	dataDir = "data"
)

var shareName = backends.Word("-_.")

var (
	_ backends.LabelUpdater = backend{}
	_ backends.Identifier   = backend{}
)

type backend struct {
	backends.Config
	states nodestate.Store
}

// store is the pool's directory in the share, through one client.
type store struct {
	catalog.Catalog
	dir string
}

func (b backend) storeAt(root string) store {
	s := store{dir: filepath.Join(root, b.Pool)}
	s.Catalog = catalog.New(name, s.dir, s.removeVolume)
	return s
}

func (s store) removeVolume(ctx context.Context, dir string) error {
	if err := s.releaseGID(dir); err != nil {
		return err
	}
	return catalog.RemoveTree(ctx, dir)
}

var errNoShare = backends.ErrInvalid.Errorf("this pool has no setting volume, so it serves only PVs with the option existing; add one to pool.yaml")

// reading runs op through any client.
func (b backend) reading(ctx context.Context, op func(store) error) error {
	if b.Settings["volume"] == "" {
		return errNoShare
	}
	return b.withClient(ctx, export{share: b.Settings["volume"]}, func(root string) error { return op(b.storeAt(root)) })
}

// changing runs op through a client that may set quotas, and keeps other nodes from the volume meanwhile.
func (b backend) changing(ctx context.Context, key string, op func(store) error) error {
	if b.Settings["volume"] == "" {
		return errNoShare
	}
	return b.withOwnClient(ctx, export{share: b.Settings["volume"]}, func(root string) error {
		s := b.storeAt(root)
		unlock, err := s.lock(ctx, key)
		if err != nil {
			return err
		}
		defer unlock()
		return op(s)
	})
}

func (b backend) Create(ctx context.Context, spec backends.Spec) (v backends.Volume, err error) {
	gids, err := gidRangeOf(spec.Options)
	if err != nil {
		return v, err
	}
	err = b.changing(ctx, spec.Key, func(s store) (err error) {
		v, err = s.Add(ctx, spec, func(dir string, e *catalog.Entry) (err error) {
			e.Size = backends.RoundUp(spec.Size, backends.MiB)
			data := filepath.Join(dir, dataDir)
			if err := os.Mkdir(data, 0o700); err != nil {
				return err
			}
			if e.GID, err = s.takeGID(dir, spec.Key, gids); err != nil {
				return err
			}
			host.Checkpoint("gid-taken")
			return errors.Join(os.Chown(data, 0, e.GID), b.setQuota(data, e.Size))
		})
		return err
	})
	return v, err
}

func (b backend) Lookup(ctx context.Context, key string) (v backends.Volume, err error) {
	err = b.reading(ctx, func(s store) (err error) {
		v, err = s.Lookup(ctx, key)
		return err
	})
	return v, err
}

func (b backend) List(ctx context.Context) (volumes []backends.Volume, err error) {
	err = b.reading(ctx, func(s store) (err error) {
		volumes, err = s.List(ctx)
		return err
	})
	return volumes, unlessNoShare(err)
}

func unlessNoShare(err error) error {
	if errors.Is(err, errNoShare) {
		return nil
	}
	return err
}

func (b backend) PoolID(ctx context.Context, proposal string) (id string, err error) {
	err = b.reading(ctx, func(s store) (err error) {
		link := filepath.Join(s.dir, "id")
		if id, err = os.Readlink(link); proposal == "" || !errors.Is(err, fs.ErrNotExist) {
			return host.IgnoreMissing(err)
		}
		if err := cmp.Or(host.MakeDir(s.dir), os.Symlink(proposal, link)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		id, err = os.Readlink(link)
		return err
	})
	return id, unlessNoShare(err)
}

func (b backend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

func (b backend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	return b.reading(ctx, func(s store) error {
		unlock, err := s.lock(ctx, key)
		if err != nil {
			return err
		}
		defer unlock()
		return s.UpdateLabels(ctx, key, change)
	})
}

func (b backend) Delete(ctx context.Context, key string) error {
	if _, open, err := b.states.Read(key); open || err != nil {
		return errors.Join(err, backends.ErrInUse.Errorf("the volume is open on this node; unmount it first"))
	}
	return b.changing(ctx, key, func(s store) error { return s.Remove(ctx, key, func() error { return b.checkUnused(s, key) }) })
}

func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	if size <= v.Size {
		return v, nil
	}
	if v.Existing != "" {
		return v, backends.ErrInvalid.Errorf("%s has %s; give it more with gluster's own tools", v.Existing, backends.FormatSize(v.Size))
	}
	err := b.changing(ctx, v.Key, func(s store) error {
		// Another node may have grown it further meanwhile.
		now, err := s.Lookup(ctx, v.Key)
		if err != nil {
			return err
		}
		size = max(backends.RoundUp(size, backends.MiB), now.Size)
		if err := b.setQuota(s.Path(v.Key, dataDir), size); err != nil {
			return err
		}
		v, err = s.Resize(v, size)
		return err
	})
	return v, err
}

func (b backend) Debris(ctx context.Context) (keys []string, err error) {
	err = b.reading(ctx, func(s store) (err error) {
		keys, err = s.Debris(ctx)
		return err
	})
	leaving, leavingErr := host.ReadDir(b.leavingDir())
	for _, note := range leaving {
		keys = append(keys, note.Name())
	}
	return keys, errors.Join(unlessNoShare(err), leavingErr)
}

func (b backend) Sweep(ctx context.Context, key string) error {
	return errors.Join(b.finishLeaving(ctx, key), b.changing(ctx, key, func(s store) error { return s.Sweep(ctx, key) }))
}

// Borrow takes SHARE or SHARE/PATH.
func (b backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	v := backends.Volume{Key: key, Existing: existing}
	share, path, _ := strings.Cut(existing, "/")
	if _, err := shareName(share); err != nil || path != "" && !filepath.IsLocal(path) {
		return v, backends.ErrInvalid.Errorf("existing must be a GlusterFS volume, or VOLUME/DIRECTORY, not %s", backends.Quote(existing))
	}
	var lookErr error
	err := b.throughAnyExport(ctx, key, share, path, func(e export, below string) error {
		return b.withClient(ctx, e, func(root string) error {
			v.Size, lookErr = measure(root, below)
			return nil
		})
	})
	if errors.Is(lookErr, os.ErrNotExist) {
		return v, backends.ErrNotFound.Errorf("the GlusterFS volume %s has no directory %s", share, backends.Quote(path))
	}
	return v, cmp.Or(err, lookErr)
}

func measure(root, path string) (size int64, err error) {
	dir, err := descend(root, path)
	if err != nil {
		return 0, err
	}
	space, _, err := host.FilesystemSpace(dir)
	return space.Total, err
}

// descend follows no link: whoever can write to the share could aim one at this node's own files.
func descend(root, path string) (string, error) {
	dir := root
	for element := range strings.SplitSeq(filepath.Clean(path), "/") {
		if element == "." {
			continue
		}
		dir = filepath.Join(dir, element)
		if err := host.CheckDir(dir); err != nil {
			return "", err
		}
	}
	return dir, nil
}

func (b backend) Open(ctx context.Context, v backends.Volume) (backends.Source, error) {
	if v.Existing != "" {
		return b.openExisting(ctx, v)
	}
	root, err := b.join(ctx, v.Key, export{share: b.Settings["volume"]}, b.marker())
	if err != nil {
		return backends.Source{}, err
	}
	if err := b.storeAt(root).mark(ctx, v.Key, b.marker()); err != nil {
		return backends.Source{}, err
	}
	_ = os.Remove(filepath.Join(b.leavingDir(), v.Key)) // Close writes it again if need be
	dir, err := descend(root, b.storeAt("").Path(v.Key, dataDir))
	return backends.Source{Dir: dir}, err
}

func (b backend) openExisting(ctx context.Context, v backends.Volume) (source backends.Source, err error) {
	share, path, _ := strings.Cut(v.Existing, "/")
	var root, rest string
	err = b.throughAnyExport(ctx, v.Key, share, path, func(e export, below string) (err error) {
		rest = below
		root, err = b.join(ctx, v.Key, e, "")
		return err
	})
	if err == nil {
		source.Dir, err = descend(root, rest)
	}
	return source, err
}

// join notes that a volume uses an export's shared client, and returns where that is mounted.
func (b backend) join(ctx context.Context, key string, e export, marker string) (root string, err error) {
	if err := b.states.Write(key, nodestate.State{Name: e.name(), ID: marker}); err != nil {
		return "", err
	}
	return b.startSharedClient(ctx, e)
}

// Close needs nothing of the servers or the client, either of which may be dead.
func (b backend) Close(ctx context.Context, key string) error {
	state, open, err := b.states.Read(key)
	if err != nil {
		return err
	}
	if state.ID != "" {
		b.leave(ctx, key, state.ID)
	}
	lock, err := b.lockClients(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	if !open {
		return b.states.Remove(key)
	}
	return b.leaveSharedClient(state.Name, key)
}
