package sharedfs

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

// Open implements [backends.Backend].
func (b Backend) Open(ctx context.Context, v backends.Volume) (source backends.Source, err error) {
	defer func() {
		if err == nil {
			_ = os.Remove(filepath.Join(b.leavingDir(), v.Key)) // Close writes it again if need be
		}
	}()
	if v.Existing != "" {
		return b.openExisting(ctx, v)
	}
	home, err := b.fs.Home(v.Key)
	if err != nil {
		return source, err
	}
	if locator, ok := b.fs.(DataLocator); ok {
		return b.openLocated(ctx, v.Key, locator)
	}
	root, err := b.join(ctx, v.Key, home.Export, nodestate.State{ID: b.marker(), Via: home.Dir})
	if err != nil {
		return source, err
	}
	if err := b.inStore(ctx, root, home, v.Key, func(s Store) error { return s.mark(ctx, v.Key, b.marker()) }); err != nil {
		return source, err
	}
	source.Dir, err = descend(root, b.storeAt("", home).Path(v.Key, DataDir))
	return source, err
}

func (b Backend) openLocated(ctx context.Context, key string, locator DataLocator) (source backends.Source, err error) {
	var data Place
	err = b.Reading(ctx, key, func(s Store) (err error) {
		if data, err = locator.LocateData(s, key); err != nil {
			return err
		}
		// The state comes before the marker, which only the state leads Close to.
		if err := b.states.Write(key, nodestate.State{Name: data.Name, ID: b.marker()}); err != nil {
			return err
		}
		return s.mark(ctx, key, b.marker())
	})
	if err != nil {
		return source, err
	}
	root, err := b.startSharedClient(ctx, data.Export)
	if err == nil {
		source.Dir, err = descend(root, data.Dir)
	}
	return source, err
}

// join notes that a volume uses an export's shared client, and returns where that is mounted.
func (b Backend) join(ctx context.Context, key string, e Export, state nodestate.State) (root string, err error) {
	state.Name = e.Name
	if err := b.states.Write(key, state); err != nil {
		return "", err
	}
	return b.startSharedClient(ctx, e)
}

// Borrow implements [backends.PreProvisioned].
func (b Backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	v := backends.Volume{Key: key, Existing: existing}
	var lookErr error
	err := b.throughAnyPlace(ctx, key, existing, func(p Place) error {
		root, err := b.connect(ctx, p.Export, false)
		if err != nil {
			return err
		}
		defer root.Close()
		if v.Size, lookErr = measure(pathOf(root), p.Dir); errors.Is(lookErr, fs.ErrNotExist) {
			lookErr = backends.ErrNotFound.Errorf("%s has no directory %s", p.Title, backends.Quote(p.Dir))
		}
		return nil
	})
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

func (b Backend) openExisting(ctx context.Context, v backends.Volume) (source backends.Source, err error) {
	var root, below string
	err = b.throughAnyPlace(ctx, v.Key, v.Existing, func(p Place) (err error) {
		below = p.Dir
		root, err = b.join(ctx, v.Key, p.Export, nodestate.State{})
		return err
	})
	if err == nil {
		source.Dir, err = descend(root, below)
	}
	return source, err
}

// throughAnyPlace calls connect with each way to existing storage, until one works.
func (b Backend) throughAnyPlace(ctx context.Context, key, existing string, connect func(Place) error) error {
	places, err := b.fs.Locate(key, existing)
	if err != nil {
		return err
	}
	state, _, _ := b.states.Read(key)
	if i := slices.IndexFunc(places, func(p Place) bool { return p.Name == state.Name }); i > 0 {
		places[0], places[i] = places[i], places[0] // an open volume keeps its client
	}
	var failures []error
	for _, p := range places {
		err := connect(p)
		if err == nil {
			return nil
		}
		if failures = append(failures, err); ctx.Err() != nil {
			break
		}
	}
	return errors.Join(failures...)
}
