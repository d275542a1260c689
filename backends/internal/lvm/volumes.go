package lvm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

func (b *backend) Lookup(ctx context.Context, key string) (backends.Volume, error) {
	g, err := b.readGroup(ctx)
	if err != nil {
		return backends.Volume{}, err
	}
	return b.volume(g, key)
}

func (b *backend) List(ctx context.Context) (volumes []backends.Volume, err error) {
	g, err := b.readGroup(ctx)
	if err != nil {
		return nil, err
	}
	var unreadable []error
	for _, lv := range g.volumes {
		key := b.keyOf(&lv)
		if key == "" || lv.name != namePrefix+key || b.isDraft(&lv) {
			continue
		}
		if v, err := b.volume(g, key); err != nil {
			unreadable = append(unreadable, backends.VolumeError{Key: key, Err: err})
		} else {
			volumes = append(volumes, v)
		}
	}
	return volumes, errors.Join(unreadable...)
}

// Borrow takes a logical volume of the pool's group, by its own name alone.
func (b *backend) Borrow(ctx context.Context, key, existing string) (v backends.Volume, err error) {
	if _, err := parseName(existing); err != nil {
		return v, backends.ErrInvalid.Errorf("existing names a logical volume of the group %q, without the group or a path: %w", b.group, err)
	}
	g, err := b.readGroup(ctx)
	if err != nil {
		return v, err
	}
	switch lv := g.find(existing); {
	case lv == nil && g.isPartial:
		return v, g.checkWhole()
	case lv == nil:
		return v, backends.ErrNotFound.Errorf("volume group %q has no logical volume %q; `lvs %[1]s` shows what it has", b.group, existing)
	case strings.HasPrefix(existing, namePrefix) && tagValue(lv.tags, poolTag) != "":
		// Under a second name it would have a second lock.
		return v, backends.ErrInvalid.Errorf("%s is one of Stowage's own; mount it by its name, without the option existing", b.path(existing))
	case lv.isPool:
		return v, backends.ErrInvalid.Errorf("%s is a pool of other logical volumes; name one of those", b.path(existing))
	default:
		return backends.Volume{Key: key, Size: lv.size, Existing: existing}, nil
	}
}

func (b *backend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels needs no lock but the engine's, since there is no other node.
func (b *backend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	g, err := b.readGroup(ctx)
	if err != nil {
		return err
	}
	lv, err := b.own(g, key)
	if err != nil {
		return err
	}
	old, err := b.labelsText(lv)
	if err != nil {
		return err
	}
	return host.EditLabels(b.labelsPlace(lv), old, change, func(text string) error {
		if err := g.checkWhole(); err != nil {
			return err
		}
		_, err := b.storeLabels(ctx, key, encodeTag(old), text)
		return err
	})
}

// storeLabels puts the labels in the place of another tag, and returns the volume as lvm then reports it.
func (b *backend) storeLabels(ctx context.Context, key, oldTag, text string) (v backends.Volume, err error) {
	name, tag := namePrefix+key, encodeTag(text)
	if err := b.change(ctx, "lvchange", "--deltag", oldTag, "--addtag", tag, b.path(name)); err != nil {
		return v, err
	}
	g, err := b.readGroup(ctx)
	if err != nil {
		return v, err
	}
	if lv := g.find(name); lv == nil || !slices.Contains(lv.tags, tag) {
		return v, notDone("changed the tags of " + b.path(name))
	}
	return b.volume(g, key)
}

func notDone(what string) error {
	return fmt.Errorf("lvm reported success, but has not %s; check the node's copy of it, and lvm.conf", what)
}

func (b *backend) Delete(ctx context.Context, key string) error {
	if state, _, err := b.states.Read(key); err != nil {
		return err
	} else if state.AttachedTo != "" {
		return backends.ErrInUse.Errorf("the volume is attached to node %q; detach it first", state.AttachedTo)
	}
	g, err := b.readWithoutDrafts(ctx, key)
	if err != nil {
		return err
	}
	lv, err := b.own(g, key)
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	if device, isActive := b.findDevice(lv.name); isActive {
		if busy, _ := host.IsDeviceBusy(device.path()); busy {
			return backends.ErrInUse.Errorf("%s is still mounted or in use, perhaps in another mount namespace; its device is %s", b.path(lv.name), device.path())
		}
	}
	if err := b.remove(ctx, g, lv); err != nil {
		return err
	}
	if g, err = b.readGroup(ctx); err == nil && g.find(lv.name) != nil {
		return notDone("removed " + b.path(lv.name))
	}
	return err
}

// remove is for one of the pool's own. lvm refuses a volume that is open.
func (b *backend) remove(ctx context.Context, g *group, lv *logicalVolume) error {
	if err := g.checkWhole(); err != nil {
		return err
	}
	// lvremove takes with it every snapshot that needs the volume. Only a thin one in the same pool does not.
	for _, other := range g.volumes {
		if other.origin == lv.name && (other.thinPool == "" || other.thinPool != lv.thinPool) && !b.isDraft(&other) {
			return backends.ErrInUse.Errorf("%s has the snapshot %s, which Stowage did not make, and which would go with it; remove that first", b.path(lv.name), other.name)
		}
	}
	return b.change(ctx, "lvremove", "--yes", b.path(lv.name))
}

// readWithoutDrafts removes what a killed call has left of a key, and returns the group as it then is.
func (b *backend) readWithoutDrafts(ctx context.Context, key string) (*group, error) {
	g, err := b.readGroup(ctx)
	for _, name := range []string{namePrefix + key + scratchSuffix, namePrefix + key} {
		if err != nil {
			break
		}
		if lv := g.find(name); lv != nil && b.isDraft(lv) {
			if err = b.remove(ctx, g, lv); err == nil {
				g, err = b.readGroup(ctx)
			}
		}
	}
	return g, err
}

func (b *backend) Debris(ctx context.Context) ([]string, error) {
	keys, statesErr := b.states.Debris()
	g, err := b.readGroup(ctx)
	if err != nil {
		return keys, errors.Join(statesErr, err)
	}
	for _, lv := range g.volumes {
		if b.isDraft(&lv) {
			keys = append(keys, b.keyOf(&lv))
		}
	}
	slices.Sort(keys)
	return slices.Compact(keys), statesErr
}

func (b *backend) Sweep(ctx context.Context, key string) error {
	_, err := b.readWithoutDrafts(ctx, key)
	return errors.Join(err, b.states.Sweep(key))
}
