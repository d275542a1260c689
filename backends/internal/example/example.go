// Package example is the smallest complete backend, for docs/writing-a-backend.md. No driver includes it.
// A volume is the file example/KEY.json in the pool's directory, and the directory example/KEY beside it.
package example

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name:    "example",
		Summary: "A directory on the node, with no size limit",
		Reach:   backends.OwnNode,
		Options: backends.Options{backends.ModeOption},
		New: func(c backends.Config) (backends.Backend, error) {
			return backend{root: filepath.Join(c.Dir, "example")}, nil
		},
	}
}

// The engine finds optional interfaces by type assertion, so a wrong signature would silently drop the feature.
var _ backends.Grower = backend{}

type backend struct{ root string }

// metadata is the content of KEY.json. The volume exists exactly as long as that file does.
type metadata struct {
	host.Versioned
	Size   int64           `json:"size"`
	Labels backends.Labels `json:"labels"`
}

func (b backend) dataDir(key string) string      { return filepath.Join(b.root, key) }
func (b backend) metadataFile(key string) string { return filepath.Join(b.root, key+".json") }

func (b backend) read(key string) (m metadata, err error) {
	if err = host.ReadDocument(b.metadataFile(key), &m); errors.Is(err, fs.ErrNotExist) {
		return m, backends.ErrNotFound.Errorf("%s does not exist", b.metadataFile(key))
	}
	return m, err
}

func (b backend) write(key string, m metadata) error {
	if err := host.WriteDocument(b.metadataFile(key), &m); err != nil {
		return err
	}
	return host.Sync(b.root)
}

func (b backend) Create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	if v, err := b.Lookup(ctx, s.Key); err == nil {
		return v, v.Satisfies(s)
	} else if !errors.Is(err, backends.ErrNotFound) {
		return v, err
	}
	if err := host.MakeDir(b.dataDir(s.Key)); err != nil {
		return backends.Volume{}, err
	}
	// A directory needs no mkfs. The engine sets its mode at the first mount.
	s.Labels.Setup = backends.Formatted
	if err := b.write(s.Key, metadata{Size: s.Size, Labels: s.Labels}); err != nil {
		return backends.Volume{}, err
	}
	return b.Lookup(ctx, s.Key)
}

func (b backend) Lookup(_ context.Context, key string) (backends.Volume, error) {
	m, err := b.read(key)
	return backends.Volume{Key: key, Size: m.Size, Labels: m.Labels}, err
}

func (b backend) List(ctx context.Context) (volumes []backends.Volume, err error) {
	files, err := host.ReadDir(b.root)
	for _, file := range files {
		key, isMetadata := strings.CutSuffix(file.Name(), ".json")
		if !isMetadata || !backends.IsKey(key) {
			continue
		}
		if v, lookupErr := b.Lookup(ctx, key); lookupErr == nil {
			volumes = append(volumes, v)
		} else if !errors.Is(lookupErr, backends.ErrNotFound) { // it may have just been deleted
			err = errors.Join(err, backends.VolumeError{Key: key, Err: lookupErr})
		}
	}
	return volumes, err
}

func (b backend) Relabel(_ context.Context, key string, l backends.Labels) error {
	m, err := b.read(key)
	if err != nil {
		return err
	}
	m.Labels = l
	return b.write(key, m)
}

// Delete removes the metadata last, so that a killed call leaves a volume that can be listed and deleted again.
func (b backend) Delete(_ context.Context, key string) error {
	if err := host.IgnoreMissing(host.CheckUnmounted(b.dataDir(key))); err != nil {
		return err
	}
	if err := os.RemoveAll(b.dataDir(key)); err != nil {
		return err
	}
	return host.IgnoreMissing(os.Remove(b.metadataFile(key)))
}

func (b backend) Open(_ context.Context, v backends.Volume) (backends.Source, error) {
	return backends.Source{Dir: b.dataDir(v.Key)}, host.CheckDir(b.dataDir(v.Key))
}

// Close has nothing to undo, because Open attaches and mounts nothing.
func (backend) Close(context.Context, string) error { return nil }

// Grow only records the new size, because this backend does not enforce sizes.
func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	m, err := b.read(v.Key)
	if err != nil {
		return v, err
	}
	m.Size = max(m.Size, size)
	if err := b.write(v.Key, m); err != nil {
		return v, err
	}
	return b.Lookup(ctx, v.Key)
}
