//go:build !lite

package portworx

import (
	"cmp"
	"context"
	"errors"
	"maps"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

func newBackend(c backends.Config) (backends.Backend, error) {
	return backend{Config: c, states: nodestate.New(c, "auth-token", "tokenFile")}, nil
}

var (
	_ backends.LabelUpdater   = backend{}
	_ backends.Grower         = backend{}
	_ backends.Cloner         = backend{}
	_ backends.PreProvisioned = backend{}
)

type backend struct {
	backends.Config
	states nodestate.Store
}

// withoutLabels describes a volume by what the server alone knows of it.
func withoutLabels(key string, found volume) backends.Volume {
	return backends.Volume{Key: key, Size: found.Spec.Size, OneNode: !found.Spec.isShared()}
}

// toVolume returns ErrConflict for a volume that Stowage did not make.
func toVolume(found volume) (v backends.Volume, err error) {
	name := found.Locator.Name
	v = withoutLabels(name, found)
	text, ours := found.Locator.Labels[labelsLabel]
	if !ours {
		return v, backends.ErrConflict.Errorf("the server has a volume %s without Stowage's labels; it is left alone", name)
	}
	v.Labels, err = host.DecodeLabels("the label "+labelsLabel+" of volume "+name, text)
	return v, err
}

func (b backend) Lookup(ctx context.Context, key string) (backends.Volume, error) {
	found, err := b.inspect(ctx, key, key)
	if err != nil {
		return backends.Volume{}, err
	}
	if b.isUnfinishedClone(found) {
		return backends.Volume{}, backends.ErrNotFound.Errorf("the cloning of volume %s was cut short", key)
	}
	return toVolume(found)
}

func (b backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	if _, err := backends.Word("-_.")(existing); err != nil {
		return backends.Volume{}, backends.ErrInvalid.Errorf("existing is a volume's name or id: %w", err)
	}
	found, err := b.inspect(ctx, key, existing)
	v := withoutLabels(key, found)
	v.Existing = existing
	return v, err
}

func (b backend) List(ctx context.Context) (volumes []backends.Volume, _ error) {
	all, err := b.enumerate(ctx)
	errs := []error{err}
	for _, found := range all {
		// A snapshot or a clone has its parent's labels, but not its name.
		if v, err := toVolume(found); err != nil {
			errs = append(errs, backends.VolumeError{Key: v.Key, Err: err})
		} else if v.Key == backends.Key(b.Pool, v.Labels.Name) {
			volumes = append(volumes, v)
		}
	}
	return volumes, errors.Join(errs...)
}

func (b backend) Create(ctx context.Context, s backends.Spec) (backends.Volume, error) {
	if v, err := b.Lookup(ctx, s.Key); err == nil {
		return v, v.Satisfies(s)
	} else if !errors.Is(err, backends.ErrNotFound) {
		return v, err
	}
	spec, wanted, err := b.describe(s)
	if err != nil {
		return backends.Volume{}, err
	}
	if err := b.create(ctx, s.Key, wanted, spec); err != nil {
		return backends.Volume{}, err
	}
	return b.Lookup(ctx, s.Key)
}

// describe turns a spec into the server's terms.
func (b backend) describe(s backends.Spec) (volumeSpec, locator, error) {
	options := map[string]string{}
	for _, option := range specOptions() {
		if value := s.Options[option.Name]; value != "" {
			options[option.Name] = value
		}
	}
	labels := s.Labels
	if fs := options["fs"]; fs != "" && labels.FSType != "" && fs != labels.FSType {
		return volumeSpec{}, locator{}, backends.ErrInvalid.Errorf("fs is %s, but fsType is %s; remove one", fs, labels.FSType)
	}
	labels.FSType, labels.Setup = cmp.Or(options["fs"], labels.FSType, backends.FSTypeOption.Default), backends.Formatted
	options["fs"] = labels.FSType
	spec, classLabels, err := parseSpec(options)
	if err != nil {
		return volumeSpec{}, locator{}, backends.ErrInvalid.Errorf("the class's parameters: %w", err)
	}
	if s.ManyNodes && !spec.isShared() {
		return volumeSpec{}, locator{}, backends.ErrInvalid.Errorf(`only a shared volume can be ReadWriteMany or ReadOnlyMany; add sharedv4: "true" to the class`)
	}
	spec.Size = backends.RoundUp(s.Size, backends.GiB)
	s.Labels = labels
	// Portworx reads parameters from the labels too, and some only from there.
	delete(options, "labels")
	maps.Copy(classLabels, options)
	wanted, err := b.locatorFor(s, classLabels)
	return spec, wanted, err
}

func (b backend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels reads and then writes. The API has no precondition, so another node's change in between is lost.
func (b backend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	found, err := b.inspect(ctx, key, key)
	if err != nil {
		return err
	}
	// All are sent, whether the server merges labels or replaces them.
	all := maps.Clone(found.Locator.Labels)
	return host.EditLabels("the label "+labelsLabel+" of volume "+key, all[labelsLabel], change, func(text string) error {
		all[labelsLabel] = text
		updated, err := host.DecodeLabels("the new labels", text)
		if err != nil {
			return err
		}
		setClaimLabels(all, updated.Claim)
		return b.update(ctx, key, found.ID, update{Locator: locator{Name: key, Labels: all}})
	})
}

func (b backend) Delete(ctx context.Context, key string) error {
	found, err := b.inspect(ctx, key, key)
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	if _, err := toVolume(found); err != nil && !b.isUnfinishedClone(found) {
		return err
	}
	return b.remove(ctx, key, found)
}

func (b backend) remove(ctx context.Context, key string, found volume) error {
	// Portworx also attaches a volume internally, for work of its own, which does not count as a use.
	// Any other attachment counts, even if the server does not say on which node.
	isAttached := found.State == stateAttached && found.AttachedState != attachedInternally
	if isAttached || len(found.AttachPath) > 0 {
		return backends.ErrInUse.Errorf("the volume is attached or mounted on %s; stop its pods first", cmp.Or(found.AttachedOn, "some node"))
	}
	return b.destroy(ctx, key, found.ID)
}

// Grow resizes the volume, and the server then grows its filesystem.
func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	found, err := b.inspect(ctx, v.Key, cmp.Or(v.Existing, v.Key))
	if err != nil {
		return v, err
	}
	if size > found.Spec.Size {
		if err := b.resize(ctx, v.Key, found, backends.RoundUp(size, backends.GiB)); err != nil {
			return v, err
		}
		if found, err = b.inspect(ctx, v.Key, found.ID); err != nil {
			return v, err
		}
	}
	if v.Size = found.Spec.Size; v.Size < size {
		return v, backends.ErrUnavailable.Errorf("the server has accepted the growth, but the volume still has %s; see Portworx's alerts, and try again", backends.FormatSize(v.Size))
	}
	return v, nil
}
