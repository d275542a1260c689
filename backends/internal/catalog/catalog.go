// Package catalog keeps volumes as directories, for backends whose storage is
// a filesystem:
//
//	volumes/KEY/volume.json   the labels and the size
//	volumes/KEY/...           the backend's own files
//	volumes/.KEY/             a volume that is being made or removed
//
// A volume appears and disappears by one rename, so none is ever seen in part. What a killed call leaves under the
// hidden name is called debris, as in [backends.Cleaner], and Sweep removes it.
package catalog

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

const entryFile = "volume.json"

// Entry is the content of volume.json.
type Entry struct {
	host.Versioned
	Backend string          `json:"backend"`
	Size    int64           `json:"size"`
	Labels  backends.Labels `json:"labels"`

	// SectorSize is that of the device, for a volume that has one.
	SectorSize int `json:"sectorSize,omitempty"`

	// GID is the volume's own group, if it has one.
	GID int `json:"gid,omitempty"`

	// Project is the volume's project ID for quotas, if it has one.
	Project uint32 `json:"project,omitempty"`
}

// Catalog implements the methods that such backends have in common. A backend embeds it.
type Catalog struct {
	// Dir holds the volumes.
	Dir string

	// RenameUnlinks is set for a filesystem on which a rename that fails may have removed its target. See nextEntryFile.
	RenameUnlinks bool

	backend string
	remove  func(ctx context.Context, dir string) error
}

// New returns a pool's catalogue. remove deletes a volume's hidden directory and all that is in it.
func New(backend, poolDir string, remove func(ctx context.Context, dir string) error) Catalog {
	return Catalog{Dir: filepath.Join(poolDir, "volumes"), backend: backend, remove: remove}
}

// Path returns where a volume keeps the named file.
func (c Catalog) Path(key, name string) string { return filepath.Join(c.Dir, key, name) }

// DebrisDir returns the hidden directory in which a volume is while it is being made or removed.
func (c Catalog) DebrisDir(key string) string { return filepath.Join(c.Dir, "."+key) }

// KeyOf returns the key of a path that DebrisDir returned.
func KeyOf(debrisDir string) string { return strings.TrimPrefix(filepath.Base(debrisDir), ".") }

// Add implements Create. fill puts the backend's files into a new directory,
// makes them durable and completes the entry.
func (c Catalog) Add(ctx context.Context, s backends.Spec, fill func(dir string, e *Entry) error) (backends.Volume, error) {
	if v, err := c.Lookup(ctx, s.Key); err == nil {
		return v, v.Satisfies(s)
	} else if !errors.Is(err, backends.ErrNotFound) {
		return v, err
	}
	if err := host.MakeDir(c.Dir); err != nil {
		return backends.Volume{}, err
	}
	if err := c.Sweep(ctx, s.Key); err != nil {
		return backends.Volume{}, err
	}
	if err := c.build(s, fill); err != nil {
		_ = c.Sweep(context.WithoutCancel(ctx), s.Key) // gc tries again
		return backends.Volume{}, err
	}
	return c.Lookup(ctx, s.Key)
}

func (c Catalog) build(s backends.Spec, fill func(dir string, e *Entry) error) error {
	draft := c.DebrisDir(s.Key)
	if err := os.Mkdir(draft, 0o700); err != nil {
		return err
	}
	entry := Entry{Backend: c.backend, Size: s.Size, Labels: s.Labels}
	entry.Labels.Setup = backends.Formatted
	if err := fill(draft, &entry); err != nil {
		return err
	}
	if err := Write(draft, entry); err != nil {
		return err
	}
	host.Checkpoint("volume-drafted")
	if err := os.Rename(draft, c.Path(s.Key, "")); err != nil {
		return err
	}
	return host.Sync(c.Dir)
}

// Write stores an entry, durably, in the directory of a volume or of a draft.
func Write(dir string, entry Entry) error {
	if err := host.WriteDocument(filepath.Join(dir, entryFile), &entry); err != nil {
		return err
	}
	return host.Sync(dir)
}

// Read returns a volume's entry. It refuses a symbolic link in the place of the volume's directory, or of Dir.
func (c Catalog) Read(key string) (Entry, error) {
	var entry Entry
	for _, dir := range []string{c.Dir, c.Path(key, "")} {
		if err := host.CheckDir(dir); errors.Is(err, fs.ErrNotExist) {
			return entry, backends.ErrNotFound.Errorf("%s does not exist", dir)
		} else if err != nil {
			return entry, err
		}
	}
	if err := c.readEntry(key, &entry); err != nil {
		return entry, fmt.Errorf("the data in %s is untouched, but its labels cannot be read: %w", c.Path(key, ""), err)
	}
	if entry.Backend != c.backend {
		return entry, backends.ErrConflict.Errorf("volume %q was made by the backend %q, but the pool now names %q; change the pool back",
			entry.Labels.Name, entry.Backend, c.backend)
	}
	return entry, nil
}

// ReadDebris returns the entry in a hidden directory. A missing or damaged entry is not an error, and gives the zero
// Entry.
func ReadDebris(dir string) (entry Entry, err error) {
	if err = host.ReadDocument(filepath.Join(dir, entryFile), &entry); host.IsUnreadable(err) {
		return Entry{}, nil
	}
	return entry, host.IgnoreMissing(err)
}

// Resize records that a volume has grown.
func (c Catalog) Resize(v backends.Volume, size int64) (backends.Volume, error) {
	entry, err := c.Read(v.Key)
	if err != nil {
		return v, err
	}
	v.Size, entry.Size = size, size
	return v, c.replaceEntry(v.Key, entry)
}

// Remove implements Delete. It first calls unused, which must fail if the volume is in use.
func (c Catalog) Remove(ctx context.Context, key string, unused func() error) error {
	if err := c.Sweep(ctx, key); err != nil {
		return err
	}
	if _, err := c.Read(key); errors.Is(err, backends.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	if err := unused(); err != nil {
		return err
	}
	if err := os.Rename(c.Path(key, ""), c.DebrisDir(key)); err != nil {
		return err
	}
	// Make the rename durable before any file is removed, so that after a crash the volume is either whole or gone.
	if err := host.Sync(c.Dir); err != nil {
		return err
	}
	host.Checkpoint("volume-withdrawn")
	return c.Sweep(ctx, key)
}

// Lookup implements [backends.Backend].
func (c Catalog) Lookup(_ context.Context, key string) (backends.Volume, error) {
	entry, err := c.Read(key)
	return backends.Volume{Key: key, Size: entry.Size, Labels: entry.Labels, GID: entry.GID}, err
}

// Relabel implements [backends.Backend].
func (c Catalog) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return c.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels implements [backends.LabelUpdater]. The caller has the volume's lock.
func (c Catalog) UpdateLabels(_ context.Context, key string, change func(*backends.Labels) error) error {
	entry, err := c.Read(key)
	if err != nil {
		return err
	}
	before := entry.Labels
	if err := change(&entry.Labels); err != nil || entry.Labels == before {
		return err
	}
	host.Checkpoint("labels-read")
	return c.replaceEntry(key, entry)
}

// List implements [backends.Backend].
func (c Catalog) List(ctx context.Context) ([]backends.Volume, error) {
	keys, _, err := c.scan()
	errs := []error{err}
	var volumes []backends.Volume
	for _, key := range keys {
		v, err := c.Lookup(ctx, key)
		if err == nil {
			volumes = append(volumes, v)
		} else if deleted := errors.Is(host.CheckDir(c.Path(key, "")), fs.ErrNotExist); !deleted {
			errs = append(errs, backends.VolumeError{Key: key, Err: err})
		}
	}
	return volumes, errors.Join(errs...)
}

// Debris implements [backends.Cleaner].
func (c Catalog) Debris(context.Context) ([]string, error) {
	_, debris, err := c.scan()
	return debris, err
}

// Sweep implements [backends.Cleaner].
func (c Catalog) Sweep(ctx context.Context, key string) error {
	for _, dir := range []string{c.Dir, c.DebrisDir(key)} {
		if err := host.CheckDir(dir); err != nil {
			return host.IgnoreMissing(err)
		}
	}
	return c.remove(ctx, c.DebrisDir(key))
}

// scan returns the keys of the volumes and of the hidden directories. It ignores other names, such as the lost+found
// of a disk that is mounted at Dir.
func (c Catalog) scan() (volumes, debris []string, err error) {
	entries, err := host.ReadDir(c.Dir)
	for _, entry := range entries {
		switch key, isDebris := strings.CutPrefix(entry.Name(), "."); {
		case !backends.IsKey(key):
		case isDebris:
			debris = append(debris, key)
		default:
			volumes = append(volumes, key)
		}
	}
	return volumes, debris, err
}
