package clouddisk

import (
	"context"
	"maps"

	"stowage/backends"
	"stowage/driver/host"
)

// editableBackend is the backend for a cloud that implements Editor.
type editableBackend struct{ backend }

// The optional interfaces that an editable cloud adds.
var (
	_ backends.LabelUpdater = editableBackend{}
	_ backends.Aliaser      = editableBackend{}
	_ backends.Grower       = editableBackend{}
)

func (s session) editor() Editor { return s.Cloud.(Editor) }

func (b editableBackend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels reads, changes and writes the labels. It starts again if the service reports that the disk's Version has
// changed meanwhile.
func (b editableBackend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	return b.do(ctx, backends.Volume{Key: key}, func(s session) error {
		return s.change(ctx, func(d Disk) error {
			text, err := d.labelsText()
			if err != nil {
				return err
			}
			host.Checkpoint("labels-read")
			return host.EditLabels(d.labelsLocation(), text, change, func(text string) error {
				return s.editor().SetTags(ctx, d, withLabels(d.Tags, text))
			})
		})
	})
}

func (b editableBackend) Alias(ctx context.Context, v backends.Volume, key string) error {
	return b.do(ctx, v, func(s session) error {
		return s.change(ctx, func(d Disk) error {
			// Do not replace the alias of an attached disk: detach needs it to find the disk.
			if d.Tags[aliasTag] == key || d.Tags[aliasTag] != "" && d.AttachedTo != "" {
				return nil
			}
			tags := map[string]string{}
			maps.Copy(tags, d.Tags)
			tags[aliasTag] = key
			return s.editor().SetTags(ctx, d, tags)
		})
	})
}

// Resolve returns the attached disk that has the alias key, or "" if none is attached. A detached disk with that alias
// may belong to an earlier PV of the same name.
func (b editableBackend) Resolve(ctx context.Context, key string) (string, error) {
	return withSession(ctx, b.backend, backends.Volume{}, func(s session) (string, error) {
		disks, err := s.List(ctx)
		for _, d := range disks {
			if d.Tags[aliasTag] != key {
				continue
			}
			s.existing = d.ID
			if d, err := s.disk(ctx); err != nil || d.AttachedTo != "" {
				return s.existing, err
			}
		}
		return "", err
	})
}

func (b editableBackend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	err := b.do(ctx, v, func(s session) error {
		d, err := s.reconcile(ctx,
			func(d Disk) (bool, error) { return d.Size >= size, nil },
			func(d Disk) error { return s.editor().Resize(ctx, d, backends.RoundUp(size, b.service.Unit)) })
		if err != nil {
			return err
		}
		if v.Size = d.Size; d.AttachedTo == thisInstance() {
			_, _, err = s.device(ctx, d)
		}
		return err
	})
	return v, err
}
