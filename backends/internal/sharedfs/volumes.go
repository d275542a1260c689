package sharedfs

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

// Create implements [backends.Backend].
func (b Backend) Create(ctx context.Context, spec backends.Spec) (v backends.Volume, err error) {
	err = b.Changing(ctx, spec.Key, func(s Store) (err error) {
		v, err = b.Add(ctx, s, spec, nil)
		return err
	})
	return v, err
}

// Add is Create for a caller that is inside Changing. fill, if given, puts files into the new data directory.
func (b Backend) Add(ctx context.Context, s Store, spec backends.Spec, fill func(data string) error) (backends.Volume, error) {
	return s.Add(ctx, spec, func(draft string, e *catalog.Entry) error {
		e.Size = backends.RoundUp(spec.Size, backends.MiB)
		data := filepath.Join(draft, DataDir)
		err := os.Mkdir(data, 0o700)
		if preparer, ok := b.fs.(Preparer); ok && err == nil {
			err = preparer.Prepare(s, draft, spec, e)
		}
		if fill != nil && err == nil {
			err = fill(data)
		}
		if err != nil {
			return err
		}
		return b.limit(data, e.Size)
	})
}

func (b Backend) limit(data string, size int64) error {
	if limiter, ok := b.fs.(Limiter); ok {
		return limiter.Limit(data, size)
	}
	return nil
}

// Lookup implements [backends.Backend].
func (b Backend) Lookup(ctx context.Context, key string) (v backends.Volume, err error) {
	err = b.Reading(ctx, key, func(s Store) (err error) {
		v, err = s.Lookup(ctx, key)
		return err
	})
	return v, err
}

// List implements [backends.Backend].
func (b Backend) List(ctx context.Context) (volumes []backends.Volume, err error) {
	err = b.Reading(ctx, "", func(s Store) (err error) {
		volumes, err = s.List(ctx)
		return err
	})
	return volumes, unlessNoHome(err)
}

func unlessNoHome(err error) error {
	if errors.Is(err, ErrNoHome) {
		return nil
	}
	return err
}

// PoolID implements [backends.Identifier].
func (b Backend) PoolID(ctx context.Context, proposal string) (id string, err error) {
	err = b.Reading(ctx, "", func(s Store) (err error) {
		id, err = b.readID(s)
		return host.IgnoreMissing(err)
	})
	if err != nil || id != "" || proposal == "" {
		return id, unlessNoHome(err)
	}
	// This connects again, since a private client may go on believing that there is no identity.
	err = b.Reading(ctx, "", func(s Store) error {
		if err := b.proposeID(ctx, s, proposal); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		id, err = b.readID(s)
		return err
	})
	return id, err
}

func (s Store) idPath() string { return filepath.Join(s.PoolDir, "id") }

func (b Backend) readID(s Store) (string, error) {
	if !b.traits.NoSymlinks {
		return os.Readlink(s.idPath())
	}
	id, err := os.ReadFile(s.idPath())
	return string(id), err
}

// proposeID never replaces an identity. A link is made whole in one step, or not at all; a file needs the lock.
func (b Backend) proposeID(ctx context.Context, s Store, id string) error {
	if !b.traits.NoSymlinks {
		return cmp.Or(host.MakeDir(s.PoolDir), os.Symlink(id, s.idPath()))
	}
	return s.Locked(ctx, "", func() error {
		if _, err := b.readID(s); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return host.ReplaceFile(s.idPath(), []byte(id), 0o600)
	})
}

// Relabel implements [backends.Backend].
func (b Backend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels implements [backends.LabelUpdater].
func (b Backend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	return b.Reading(ctx, key, func(s Store) error {
		return s.Locked(ctx, key, func() error { return s.UpdateLabels(ctx, key, change) })
	})
}

// Delete implements [backends.Backend].
func (b Backend) Delete(ctx context.Context, key string) error {
	if _, open, err := b.states.Read(key); open || err != nil {
		return errors.Join(err, backends.ErrInUse.Errorf("the volume is open on this node; unmount it first"))
	}
	return b.Changing(ctx, key, func(s Store) error { return s.Remove(ctx, key, func() error { return b.CheckUnused(s, key) }) })
}

// Grow implements [backends.Grower].
func (b Backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	if size <= v.Size {
		return v, nil
	}
	if v.Existing != "" {
		return v, backends.ErrInvalid.Errorf("%s has %s; give it more with its server's own tools", v.Existing, backends.FormatSize(v.Size))
	}
	err := b.Changing(ctx, v.Key, func(s Store) error {
		// Another node may have grown it further meanwhile.
		now, err := s.Lookup(ctx, v.Key)
		if err != nil {
			return err
		}
		size = max(backends.RoundUp(size, backends.MiB), now.Size)
		if err := b.limit(s.Path(v.Key, DataDir), size); err != nil {
			return err
		}
		v, err = s.Resize(v, size)
		return err
	})
	return v, err
}

// Debris implements [backends.Cleaner].
func (b Backend) Debris(ctx context.Context) (keys []string, err error) {
	err = b.Reading(ctx, "", func(s Store) (err error) {
		keys, err = s.Debris(ctx)
		return err
	})
	leaving, leavingErr := host.ReadDir(b.leavingDir())
	for _, note := range leaving {
		keys = append(keys, note.Name())
	}
	return keys, errors.Join(unlessNoHome(err), leavingErr)
}

// Sweep implements [backends.Cleaner].
func (b Backend) Sweep(ctx context.Context, key string) error {
	return errors.Join(b.finishLeaving(ctx, key), unlessNoHome(b.Changing(ctx, key, func(s Store) error { return s.Sweep(ctx, key) })))
}
