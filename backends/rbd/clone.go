package rbd

import (
	"context"
	"strconv"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	// depthKey, in an image's metadata, counts the images that it reads through.
	depthKey = "stowage.depth"

	// maxDepth is below the 16 parents that the kernel's client can follow.
	maxDepth = 12
)

// Clone goes through a snapshot that it removes at once. With the second clone
// format Ceph keeps that, and a parent that is deleted, until no clone needs them.
func (b backend) Clone(ctx context.Context, from backends.Original, s backends.Spec) (backends.Volume, error) {
	parent := b.imageOf(from.Volume)
	return b.add(ctx, s, pending{Parent: parent.name}, func(draft image) error {
		snapshot := parent.spec() + "@" + draft.name
		err := from.Hold(func() error {
			_, err := draft.rbd(ctx, "snap", "create", "--no-progress", snapshot)
			return err
		})
		if err != nil {
			return err
		}
		host.Checkpoint("captured")
		if _, err := draft.rbd(ctx, "clone", "--rbd-default-clone-format=2", snapshot, draft.spec()); err != nil {
			return err
		}
		if err := parent.removeSnapshot(ctx, draft.name); err != nil {
			return err
		}
		if err := draft.limitDepth(ctx, s.Snapshot); err != nil {
			return err
		}
		if s.Size > from.Size {
			if err := draft.resize(ctx, backends.RoundUp(s.Size, backends.MiB)); err != nil {
				return err
			}
		}
		return draft.setLabels(ctx, s.Labels)
	})
}

// limitDepth relies on a clone starting with its parent's metadata. A snapshot
// is never mapped, so it may be deeper, and is always instant.
func (i image) limitDepth(ctx context.Context, isSnapshot bool) error {
	metadata, err := i.metadata(ctx)
	if err != nil {
		return err
	}
	depth, _ := strconv.Atoi(metadata[depthKey]) // absent from an image with no parent
	if depth++; depth > maxDepth && !isSnapshot {
		if _, err := i.rbd(ctx, "flatten", "--no-progress", i.name); err != nil {
			return err
		}
		depth = 0
	}
	_, err = i.rbd(ctx, "image-meta", "set", i.name, depthKey, strconv.Itoa(depth))
	return err
}

func (i image) removeSnapshot(ctx context.Context, name string) error {
	if _, err := i.rbd(ctx, "snap", "remove", "--no-progress", i.spec()+"@"+name); !isAbsent(err) {
		return unlessMissing(err)
	}
	return nil
}

// removeDraftSnapshots is for those of another node that died in mid-clone.
func (i image) removeDraftSnapshots(ctx context.Context) error {
	snapshots, err := decode[[]struct{ Name string }](i.rbd(ctx, "snap", "list", "--format=json", i.name))
	for _, snapshot := range snapshots {
		if err == nil && strings.HasPrefix(snapshot.Name, draftPrefix) {
			err = i.removeSnapshot(ctx, snapshot.Name)
		}
	}
	return err
}
