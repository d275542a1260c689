//go:build !lite

package portworx

import (
	"cmp"
	"context"
	"errors"

	"github.com/libopenstorage/openstorage/api"
	"github.com/libopenstorage/openstorage/volume"

	"stowage/backends"
)

// Clone leaves consistency to the server, which has the filesystem. A writable
// clone cannot be given labels as it is made, so setting them is the commit.
func (b backend) Clone(ctx context.Context, from backends.CloneSource, s backends.Spec) (backends.Volume, error) {
	if v, err := b.Lookup(ctx, s.Key); err == nil {
		return v, v.Satisfies(s)
	} else if !errors.Is(err, backends.ErrNotFound) {
		return v, err
	}
	parent, err := b.inspect(ctx, s.Key, cmp.Or(from.Existing, from.Key))
	if err != nil {
		return backends.Volume{}, err
	}
	locator, err := b.locator(s, nil)
	if err != nil {
		return backends.Volume{}, err
	}
	switch found, err := b.inspect(ctx, s.Key, s.Key); {
	case errors.Is(err, backends.ErrNotFound):
	case err != nil:
		return backends.Volume{}, err
	case !b.isUnfinishedClone(found):
		return b.Clone(ctx, from, s) // another node has just finished it
	default:
		// What a killed call left holds the data of that time.
		if err := b.remove(ctx, s.Key, found); err != nil {
			return backends.Volume{}, err
		}
	}
	var id string
	err = from.Hold(func() (err error) {
		id, err = request(ctx, b, s.Key, func(d volume.VolumeDriver) (string, error) { return d.Snapshot(parent.Id, s.Snapshot, locator, false) })
		return err
	})
	if err != nil && id != "" {
		return backends.Volume{}, errors.Join(err, b.do(ctx, s.Key, func(d volume.VolumeDriver) error { return d.Delete(ctx, id) }))
	}
	if err == nil && !s.Snapshot {
		if _, err = b.Grow(ctx, backends.Volume{Key: s.Key}, s.Size); err == nil {
			err = b.do(ctx, s.Key, func(d volume.VolumeDriver) error { return d.Set(id, locator, nil) })
		}
	}
	if err != nil {
		return backends.Volume{}, err
	}
	return b.Lookup(ctx, s.Key)
}

// isUnfinishedClone is true of one that has no labels yet, or still its parent's.
func (b backend) isUnfinishedClone(found *api.Volume) bool {
	v, err := labelled(found)
	_, hasLabels := found.GetLocator().GetVolumeLabels()[labelsLabel]
	return found.GetSource().GetParent() != "" && (!hasLabels || err == nil && v.Key != backends.Key(b.Pool, v.Labels.Name))
}
