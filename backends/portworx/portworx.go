//go:build !lite

package portworx

import (
	"cmp"
	"context"
	"errors"
	"maps"

	"github.com/libopenstorage/openstorage/api"
	"github.com/libopenstorage/openstorage/api/spec"
	"github.com/libopenstorage/openstorage/volume"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/driver/host"
)

func newBackend(c backends.Config) (backends.Backend, error) {
	return backend{Config: c, states: nodestate.New(c, "auth-token", "tokenFile")}, nil
}

var _ backends.LabelUpdater = backend{}

type backend struct {
	backends.Config
	states nodestate.Store
}

func isShared(s *api.VolumeSpec) bool {
	return s.GetShared() || s.GetSharedv4() || s.GetProxySpec().GetProxyProtocol() == api.ProxyProtocol_PROXY_PROTOCOL_PURE_FILE
}

func sized(key string, found *api.Volume) backends.Volume {
	return backends.Volume{Key: key, Size: int64(found.GetSpec().GetSize()), OneNode: !isShared(found.GetSpec())}
}

func labelled(found *api.Volume) (v backends.Volume, err error) {
	name := found.GetLocator().GetName()
	v = sized(name, found)
	text, ours := found.GetLocator().GetVolumeLabels()[labelsLabel]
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
	return labelled(found)
}

func (b backend) Borrow(ctx context.Context, key, existing string) (backends.Volume, error) {
	if _, err := backends.Word("-_.")(existing); err != nil {
		return backends.Volume{}, backends.ErrInvalid.Errorf("existing is a volume's name or id: %w", err)
	}
	found, err := b.inspect(ctx, key, existing)
	v := sized(key, found)
	v.Existing = existing
	return v, err
}

func (b backend) List(ctx context.Context) (volumes []backends.Volume, _ error) {
	all, err := request(ctx, b, "", func(d volume.VolumeDriver) ([]*api.Volume, error) {
		return d.Enumerate(&api.VolumeLocator{VolumeLabels: map[string]string{poolLabel: b.Pool}}, nil)
	})
	errs := []error{err}
	for _, found := range all {
		// A snapshot or a clone has its parent's labels, but not its name.
		if v, err := labelled(found); err != nil {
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
	volumeSpec, locator, err := b.describe(s)
	if err != nil {
		return backends.Volume{}, err
	}
	if _, err := request(ctx, b, s.Key, func(d volume.VolumeDriver) (string, error) { return d.Create(ctx, locator, &api.Source{}, volumeSpec) }); err != nil {
		return backends.Volume{}, err
	}
	return b.Lookup(ctx, s.Key)
}

// describe turns a spec into the server's terms.
func (b backend) describe(s backends.Spec) (*api.VolumeSpec, *api.VolumeLocator, error) {
	options := map[string]string{}
	for _, option := range specOptions() {
		if value := s.Options[option.Name]; value != "" {
			options[option.Name] = value
		}
	}
	labels := s.Labels
	if fs := options["fs"]; fs != "" && labels.FSType != "" && fs != labels.FSType {
		return nil, nil, backends.ErrInvalid.Errorf("fs is %s, but fsType is %s; remove one", fs, labels.FSType)
	}
	labels.FSType, labels.Setup = cmp.Or(options["fs"], labels.FSType, backends.FSTypeOption.Default), backends.Formatted
	options["fs"] = labels.FSType
	volumeSpec, locator, _, err := spec.NewSpecHandler().SpecFromOpts(options)
	if err != nil {
		return nil, nil, backends.ErrInvalid.Errorf("the class's parameters: %w", err)
	}
	if s.ManyNodes && !isShared(volumeSpec) {
		return nil, nil, backends.ErrInvalid.Errorf(`only a shared volume can be ReadWriteMany or ReadOnlyMany; add sharedv4: "true" to the class`)
	}
	volumeSpec.Size = uint64(backends.RoundUp(s.Size, backends.GiB))
	s.Labels = labels
	// Portworx reads parameters from the labels too, and some only from there.
	delete(options, api.SpecLabels)
	maps.Copy(locator.VolumeLabels, options)
	locator, err = b.locator(s, locator.VolumeLabels)
	return volumeSpec, locator, err
}

func (b backend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels has no precondition to send.
func (b backend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	found, err := b.inspect(ctx, key, key)
	if err != nil {
		return err
	}
	// All are sent, whether the server merges labels or replaces them.
	all := maps.Clone(found.GetLocator().GetVolumeLabels())
	return host.EditLabels("the label "+labelsLabel+" of volume "+key, all[labelsLabel], change, func(text string) error {
		all[labelsLabel] = text
		changed, err := host.DecodeLabels("the new labels", text)
		if err != nil {
			return err
		}
		nameClaim(all, changed.Claim)
		return b.do(ctx, key, func(d volume.VolumeDriver) error {
			return d.Set(found.Id, &api.VolumeLocator{Name: key, VolumeLabels: all}, nil)
		})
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
	if _, err := labelled(found); err != nil && !b.isUnfinishedClone(found) {
		return err
	}
	return b.remove(ctx, key, found)
}

func (b backend) remove(ctx context.Context, key string, found *api.Volume) error {
	// Portworx also attaches a volume for work of its own. The API's IsAttached allows for
	// that, but takes a volume for free if the server does not say where it is attached.
	isAttached := found.State == api.VolumeState_VOLUME_STATE_ATTACHED && found.AttachedState != api.AttachState_ATTACH_STATE_INTERNAL
	if isAttached || len(found.AttachPath) > 0 {
		return backends.ErrInUse.Errorf("the volume is attached or mounted on %s; stop its pods first", cmp.Or(found.AttachedOn, "some node"))
	}
	return b.do(ctx, key, func(d volume.VolumeDriver) error { return d.Delete(ctx, found.Id) })
}

// Grow leaves the filesystem to the server.
func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	found, err := b.inspect(ctx, v.Key, cmp.Or(v.Existing, v.Key))
	if err != nil {
		return v, err
	}
	if size > int64(found.Spec.Size) {
		found.Spec.Size = uint64(backends.RoundUp(size, backends.GiB))
		if err := b.do(ctx, v.Key, func(d volume.VolumeDriver) error { return d.Set(found.Id, nil, found.Spec) }); err != nil {
			return v, err
		}
		if found, err = b.inspect(ctx, v.Key, found.Id); err != nil {
			return v, err
		}
	}
	if v.Size = int64(found.GetSpec().GetSize()); v.Size < size {
		return v, backends.ErrUnavailable.Errorf("the server has accepted the growth, but the volume still has %s; see Portworx's alerts, and try again", backends.FormatSize(v.Size))
	}
	return v, nil
}
