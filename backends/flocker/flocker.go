//go:build !lite

package flocker

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/immutable"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/remote"
	"stowage/driver/host"
)

const (
	// nameField is the metadata key in which Flocker's other clients expect a dataset's name. Stowage stores the
	// volume's key there.
	nameField = "name"

	// maxValue is Flocker's limit on the characters in a metadata value, and minSize its minimum dataset size.
	maxValue = 256
	minSize  = 64 * backends.MiB
)

// backend finds a volume's dataset by name. It cannot derive the dataset's ID from the key, because Flocker never
// allows an ID to be reused.
type backend struct {
	backends.Config
	states nodestate.Store
}

// The one optional interface that the backend implements.
var _ backends.PreProvisioned = backend{}

func newBackend(c backends.Config) (backends.Backend, error) {
	return backend{c, nodestate.New(c, "", "")}, nil
}

func labelsField(n int) string { return "stowage-" + strconv.Itoa(n) }

func metadataOf(s backends.Spec) (map[string]string, error) {
	s.Labels.Setup = backends.Ready // Flocker's agent formats it, and leaves it empty and world-writable
	text, err := host.EncodeLabels(immutable.Labels(s.Labels))
	metadata := map[string]string{nameField: s.Key}
	for n, part := range slices.Collect(slices.Chunk([]rune(text), maxValue)) {
		metadata[labelsField(n)] = string(part)
	}
	return metadata, err
}

func (d dataset) volume() (v backends.Volume, err error) {
	var text strings.Builder
	for n := 0; d.Metadata[labelsField(n)] != ""; n++ {
		text.WriteString(d.Metadata[labelsField(n)])
	}
	if text.Len() == 0 {
		return v, backends.ErrConflict.Errorf("the dataset %s has none of Stowage's metadata; it is left alone", d.ID)
	}
	v = backends.Volume{Key: d.Metadata[nameField], Size: d.Size}
	v.Labels, err = host.DecodeLabels("the metadata of dataset "+d.ID, text.String())
	return v, err
}

func (b backend) find(ctx context.Context, reference string) (dataset, error) {
	c, err := b.connect()
	if err != nil {
		return dataset{}, err
	}
	return c.find(ctx, reference)
}

func (b backend) Lookup(ctx context.Context, key string) (backends.Volume, error) {
	d, err := b.find(ctx, key)
	if err != nil {
		return backends.Volume{}, err
	}
	return d.volume()
}

// Borrow looks up a pre-provisioned dataset by its ID or its name. A dataset with no size limit gets the size zero.
func (b backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	if existing == "" {
		return backends.Volume{}, backends.ErrInvalid.Errorf("existing must be a dataset's id or name")
	}
	d, err := b.find(ctx, existing)
	return backends.Volume{Key: key, Existing: existing, Size: d.Size}, err
}

func (b backend) List(ctx context.Context) (volumes []backends.Volume, _ error) {
	c, err := b.connect()
	if err != nil {
		return nil, err
	}
	now, err := c.configuration(ctx)
	errs := []error{err}
	for _, d := range now.datasets {
		if d.Metadata[labelsField(0)] == "" {
			continue
		}
		if v, err := d.volume(); err != nil {
			errs = append(errs, backends.VolumeError{Key: v.Key, Err: err})
		} else if v.Key == backends.Key(b.Pool, v.Labels.Name) {
			volumes = append(volumes, v)
		}
	}
	return volumes, errors.Join(errs...)
}

func (b backend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	v, err := b.Lookup(ctx, key)
	if err != nil {
		return err
	}
	return immutable.Relabel(v.Labels, l)
}

func (b backend) Create(ctx context.Context, s backends.Spec) (v backends.Volume, err error) {
	c, err := b.connect()
	if err != nil {
		return v, err
	}
	var made dataset
	err = c.change(ctx, func(now configuration) (_ remote.Response, err error) {
		if made, err = now.find(s.Key); !errors.Is(err, backends.ErrNotFound) {
			return remote.Response{}, err
		}
		wanted := dataset{Size: backends.RoundUp(max(s.Size, minSize), backends.MiB)}
		if wanted.Metadata, err = metadataOf(s); err != nil {
			return remote.Response{}, err
		}
		if wanted.Primary, err = c.initialPrimary(ctx); err != nil {
			return remote.Response{}, err
		}
		return c.Do(ctx, remote.Request{Method: http.MethodPost, Path: datasetsPath, Header: now.unchanged, Body: wanted, Result: &made})
	})
	if err != nil {
		return v, err
	}
	host.Checkpoint("volume-drafted")
	if v, err = made.volume(); err == nil {
		err = v.Satisfies(s)
	}
	if err != nil {
		return v, err
	}
	return v, c.awaitCreation(ctx, made.ID)
}

// initialPrimary returns the node on which to create a dataset: this one or, if Flocker does not run here, a random
// one.
func (c control) initialPrimary(ctx context.Context) (string, error) {
	if here, err := c.thisNode(ctx); !errors.Is(err, errNoAgent) {
		return here, err
	}
	all, err := c.nodes(ctx)
	if len(all) == 0 {
		return "", cmp.Or(err, backends.ErrUnavailable.Errorf("Flocker has no node to make a dataset on; start flocker-dataset-agent on one"))
	}
	return all[rand.IntN(len(all))].UUID, nil
}

// Delete refuses a leased dataset itself. The service would accept the request, and destroy the data as soon as the
// lease ended.
func (b backend) Delete(ctx context.Context, key string) error {
	c, err := b.connect()
	if err != nil {
		return err
	}
	err = c.change(ctx, func(now configuration) (remote.Response, error) {
		d, err := now.find(key)
		if err == nil {
			_, err = d.volume()
		}
		if err == nil {
			err = c.checkFree(ctx, d.ID)
		}
		if err != nil {
			return remote.Response{}, err
		}
		return c.Do(ctx, remote.Request{Method: http.MethodDelete, Path: datasetsPath + "/" + d.ID, Header: now.unchanged})
	})
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	return err
}
