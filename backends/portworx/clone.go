//go:build !lite

package portworx

import (
	"cmp"
	"context"
	"errors"

	"stowage/backends"
)

// Clone has the server make the copy, and leaves its consistency to the server too. The API cannot
// label a writable clone as it makes it, so the clone counts as finished only once its labels are set.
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
	wanted, err := b.locatorFor(s, nil)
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
		// A killed call left this clone, so its data is out of date.
		if err := b.remove(ctx, s.Key, found); err != nil {
			return backends.Volume{}, err
		}
	}
	var id string
	err = from.Hold(func() (err error) {
		id, err = b.snapshot(ctx, s.Key, parent.ID, wanted, s.Snapshot)
		return err
	})
	if err != nil && id != "" {
		return backends.Volume{}, errors.Join(err, b.destroy(ctx, s.Key, id))
	}
	if err == nil && !s.Snapshot {
		if _, err = b.Grow(ctx, backends.Volume{Key: s.Key}, s.Size); err == nil {
			err = b.update(ctx, s.Key, id, update{Locator: wanted})
		}
	}
	if err != nil {
		return backends.Volume{}, err
	}
	return b.Lookup(ctx, s.Key)
}

// isUnfinishedClone reports whether a volume is a clone that has no labels yet, or still has its parent's.
func (b backend) isUnfinishedClone(found volume) bool {
	v, err := toVolume(found)
	_, hasLabels := found.Locator.Labels[labelsLabel]
	return found.Source.Parent != "" && (!hasLabels || err == nil && v.Key != backends.Key(b.Pool, v.Labels.Name))
}
