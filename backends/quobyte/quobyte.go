//go:build !lite

package quobyte

import (
	"cmp"
	"context"
	"errors"
	"strconv"

	"stowage/backends"
	"stowage/backends/internal/nodestate"
	"stowage/backends/internal/remote"
	"stowage/driver/host"
)

// The optional interfaces that the backend implements.
var (
	_ backends.LabelUpdater   = backend{}
	_ backends.Grower         = backend{}
	_ backends.PreProvisioned = backend{}
)

type backend struct {
	backends.Config
	states nodestate.Store
}

func newBackend(c backends.Config) (backends.Backend, error) {
	return backend{c, nodestate.New(c, "", "")}, nil
}

// stored is a Quobyte volume that Stowage created. Its name is the volume's key.
type stored struct {
	backends.Volume
	uuid  string
	label string
	quota quota
}

// isUnfinished reports whether the volume has been created but has not been given its quota. A volume that has been
// used never counts, even if someone has removed its quota.
func (s stored) isUnfinished() bool { return s.Size == 0 && s.Labels.Setup == backends.Formatted }

// read fetches a volume's labels and size. It reports false for a volume that lacks Stowage's label.
func (a api) read(ctx context.Context, v listedVolume) (s stored, ours bool, err error) {
	text, err := a.label(ctx, v.UUID, labelName)
	if text == "" {
		return s, false, err
	}
	s.uuid, s.Key, s.label = v.UUID, v.Name, text
	if s.Labels, err = host.DecodeLabels("the label of volume "+v.UUID, text); err != nil {
		return s, false, err
	}
	s.quota, err = a.quota(ctx, v.UUID)
	if s.Size = s.quota.size(); err == nil && s.Size == 0 {
		s.Unlimited = true
		s.Size, err = a.labelledSize(ctx, v.UUID)
	}
	return s, err == nil, err
}

// labelledSize returns the size in sizeLabel, or zero for a volume that should have a quota instead.
func (a api) labelledSize(ctx context.Context, uuid string) (int64, error) {
	text, err := a.label(ctx, uuid, sizeLabel)
	if text == "" {
		return 0, err
	}
	size, err := backends.ParseSize(text)
	if err != nil {
		return 0, backends.ErrConflict.Errorf("the label %s of volume %s is damaged: %v; set it to the volume's size", sizeLabel, uuid, err)
	}
	return size, nil
}

// find returns the volume named key. Names are unique only within a tenant, so it refuses if several tenants have one.
func (a api) find(ctx context.Context, key string) (stored, error) {
	all, err := a.volumes(ctx)
	if err != nil {
		return stored{}, err
	}
	var found []stored
	absence := backends.ErrNotFound.Errorf("Quobyte has no volume named %s", key)
	for _, v := range all {
		if v.Name != key || v.Erasing {
			continue
		}
		s, ours, err := a.read(ctx, v)
		if err != nil {
			return stored{}, err
		}
		if ours {
			found = append(found, s)
		} else {
			absence = backends.ErrConflict.Errorf("the volume %s is named %s, but has no label of Stowage's that the pool's apiUser can see; it is left alone", v.UUID, key)
		}
	}
	switch len(found) {
	case 0:
		return stored{}, absence
	case 1:
		return found[0], nil
	}
	return stored{}, backends.ErrConflict.Errorf("the volumes %s and %s are both named %s, so neither is used; rename the one that is not the volume", found[0].uuid, found[1].uuid, key)
}

func (b backend) find(ctx context.Context, key string) (api, stored, error) {
	a, err := b.connect()
	if err != nil {
		return a, stored{}, err
	}
	s, err := a.find(ctx, key)
	return a, s, err
}

// Lookup returns ErrNotFound for an unfinished volume, which Create then finishes.
func (b backend) Lookup(ctx context.Context, key string) (backends.Volume, error) {
	_, s, err := b.find(ctx, key)
	if s.isUnfinished() {
		return backends.Volume{}, backends.ErrNotFound.Errorf("the volume %s has no quota yet", s.uuid)
	}
	return s.Volume, err
}

func (b backend) List(ctx context.Context) (volumes []backends.Volume, _ error) {
	a, err := b.connect()
	if errors.Is(err, errNoAPI) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	all, err := a.volumes(ctx)
	errs := []error{err}
	for _, v := range all {
		if !backends.IsKey(v.Name) || v.Erasing {
			continue
		}
		if s, ours, err := a.read(ctx, v); err != nil {
			errs = append(errs, backends.VolumeError{Key: v.Name, Err: err})
		} else if ours && s.Key == backends.Key(b.Pool, s.Labels.Name) {
			volumes = append(volumes, s.Volume)
		}
	}
	return volumes, errors.Join(errs...)
}

func (b backend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels is not atomic across nodes, because the API has no precondition.
func (b backend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	a, s, err := b.find(ctx, key)
	if err != nil {
		return err
	}
	return host.EditLabels("the label of volume "+s.uuid, s.label, change, func(text string) error {
		return a.setLabel(ctx, s.uuid, labelName, text)
	})
}

func (b backend) Create(ctx context.Context, spec backends.Spec) (backends.Volume, error) {
	a, s, err := b.find(ctx, spec.Key)
	if errors.Is(err, backends.ErrNotFound) {
		s, err = a.createVolume(ctx, spec)
	}
	if err != nil {
		return backends.Volume{}, err
	}
	if s.isUnfinished() {
		host.Checkpoint("volume-drafted")
		s.Size, s.Unlimited = backends.RoundUp(spec.Size, backends.MiB), false
		if err := s.Satisfies(spec); err != nil {
			return backends.Volume{}, err
		}
		if err := a.finish(ctx, s); err != nil {
			return backends.Volume{}, err
		}
	}
	return s.Volume, s.Satisfies(spec)
}

// createVolume creates a volume with its label, but no quota yet. If another machine has just created one of that name,
// it returns that one. If the name belongs to a volume that is being erased, it waits.
func (a api) createVolume(ctx context.Context, spec backends.Spec) (s stored, err error) {
	option := func(o backends.Option) string { return cmp.Or(spec.Options[o.Name], o.Default) }
	tenant, err := a.tenantID(ctx, option(tenantOption))
	if err != nil {
		return s, err
	}
	spec.Labels.Setup = backends.Formatted
	text, err := host.EncodeLabels(spec.Labels)
	if err != nil {
		return s, err
	}
	labels := []label{{Name: labelName, Value: text}}
	if spec.Options["createQuota"] == "false" {
		labels = append(labels, label{Name: sizeLabel, Value: strconv.FormatInt(backends.RoundUp(spec.Size, backends.MiB), 10)})
	}
	var refused error
	err = remote.Until(ctx, func() (_ bool, err error) {
		refused = a.command(ctx, "createVolume", params{
			"name": spec.Key, "tenant_id": tenant, "configuration_name": option(configOption),
			"root_user_id": option(userOption), "root_group_id": option(groupOption),
			"access_mode": 700, // octal digits; the first mount sets the real mode
			"label":       labels,
		})
		if refused != nil && !isNameTaken(refused) {
			return false, refused
		}
		if s, err = a.find(ctx, spec.Key); refused != nil && errors.Is(err, backends.ErrNotFound) {
			return false, nil
		}
		return true, err
	})
	if ctx.Err() != nil && isNameTaken(refused) {
		err = backends.ErrUnavailable.Errorf("Quobyte is still erasing an earlier volume named %s; try again later", spec.Key)
	}
	return s, err
}

// finish sets a new volume's quota. If Quobyte refuses, it erases the volume.
func (a api) finish(ctx context.Context, s stored) error {
	err := a.setSize(ctx, s.quota, s.Size)
	if errors.As(err, new(*rpcError)) {
		if now, _ := a.find(ctx, s.Key); now.isUnfinished() {
			_ = a.erase(ctx, now.uuid) // if this fails, `ls` shows the volume and the next Create reuses it
		}
	}
	return err
}

func (b backend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	if v.Existing != "" && size > v.Size {
		return v, backends.ErrInvalid.Errorf("Stowage sets no quota on %s; give it more with Quobyte's own tools", backends.Quote(v.Existing))
	}
	if size <= v.Size {
		return v, nil
	}
	// Read the size again: another node may have grown the volume further.
	a, s, err := b.find(ctx, v.Key)
	if err != nil || size <= s.Size {
		return s.Volume, err
	}
	hasSizeLabel := s.Unlimited && s.Size > 0
	if s.Size = backends.RoundUp(size, backends.MiB); hasSizeLabel {
		return s.Volume, a.setLabel(ctx, s.uuid, sizeLabel, strconv.FormatInt(s.Size, 10))
	}
	s.Unlimited = false
	return s.Volume, a.setSize(ctx, s.quota, s.Size)
}

func (b backend) Delete(ctx context.Context, key string) error {
	if _, open, err := b.states.Read(key); open || err != nil {
		return cmp.Or(err, backends.ErrInUse.Errorf("the volume is open on this node; unmount it first"))
	}
	a, s, err := b.find(ctx, key)
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := host.CheckShareUnmounted("/" + s.uuid); err != nil {
		return err
	}
	return a.erase(ctx, s.uuid)
}
