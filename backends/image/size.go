package image

import (
	"context"
	"os"

	"stowage/backends"
)

// A growth extends the image, and then records the new size. If it is interrupted in between,
// the volume has the new size all the same: its device, its copies and its next mount go by the file.

// Lookup implements [backends.Backend].
func (b backend) Lookup(ctx context.Context, key string) (backends.Volume, error) {
	v, err := b.Catalog.Lookup(ctx, key)
	return b.withPresentSize(v), err
}

// List implements [backends.Backend].
func (b backend) List(ctx context.Context) ([]backends.Volume, error) {
	volumes, err := b.Catalog.List(ctx)
	for i, v := range volumes {
		volumes[i] = b.withPresentSize(v)
	}
	return volumes, err
}

// withPresentSize keeps the recorded size if the image cannot be seen. Whatever opens the image reports that.
func (b backend) withPresentSize(v backends.Volume) backends.Volume {
	if !v.Labels.Growing {
		return v
	}
	if info, err := os.Lstat(b.Path(v.Key, imageFile)); err == nil {
		v.Size = max(v.Size, info.Size())
	}
	return v
}
