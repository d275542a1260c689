package clouddisk

import (
	"context"
	"maps"

	"stowage/backends"
	"stowage/driver/host"
)

// editableBackend is the backend of a cloud that is an Editor.
type editableBackend struct{ backend }

var _ backends.LabelUpdater = editableBackend{}

func (s session) editor() Editor { return s.Cloud.(Editor) }

func (b editableBackend) Relabel(ctx context.Context, key string, l backends.Labels) error {
	return b.UpdateLabels(ctx, key, backends.Replace(l))
}

// UpdateLabels starts again if the service finds that the disk's Version has changed.
func (b editableBackend) UpdateLabels(ctx context.Context, key string, change func(*backends.Labels) error) error {
	return b.do(ctx, backends.Volume{Key: key}, func(s session) error {
		return s.change(ctx, func(d Disk) error {
			text, err := d.labelsText()
			if err != nil {
				return err
			}
			host.Checkpoint("labels-read")
			return host.EditLabels(d.labelsPlace(), text, change, func(text string) error {
				return s.editor().SetTags(ctx, d, withLabels(d.Tags, text))
			})
		})
	})
}

func (b editableBackend) Alias(ctx context.Context, v backends.Volume, key string) error {
	return b.do(ctx, v, func(s session) error {
		return s.change(ctx, func(d Disk) error {
			// While it is attached, the note is what will get it detached.
			if d.Tags[aliasTag] == key || d.Tags[aliasTag] != "" && d.Holder != "" {
				return nil
			}
			tags := map[string]string{}
			maps.Copy(tags, d.Tags)
			tags[aliasTag] = key
			return s.editor().SetTags(ctx, d, tags)
		})
	})
}

// Resolve prefers a disk that is attached: the PV may have stood for another one before.
func (b editableBackend) Resolve(ctx context.Context, key string) (string, error) {
	return with(ctx, b.backend, backends.Volume{}, func(s session) (string, error) {
		disks, err := s.List(ctx)
		for _, d := range disks {
			if d.Tags[aliasTag] != key {
				continue
			}
			s.existing = d.ID
			if d, err := s.disk(ctx); err != nil || d.Holder != "" {
				return s.existing, err
			}
		}
		return "", err
	})
}

func (b editableBackend) Grow(ctx context.Context, v backends.Volume, size int64) (backends.Volume, error) {
	err := b.do(ctx, v, func(s session) error {
		d, err := s.converge(ctx,
			func(d Disk) (bool, error) { return d.Size >= size, nil },
			func(d Disk) error { return s.editor().Resize(ctx, d, backends.RoundUp(size, b.service.Unit)) })
		if err != nil {
			return err
		}
		if v.Size = d.Size; d.Holder == thisInstance() {
			_, _, err = s.device(ctx, d)
		}
		return err
	})
	return v, err
}
