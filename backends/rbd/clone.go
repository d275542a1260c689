package rbd

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	// depthKey, in an image's metadata, counts the images that it reads through.
	depthKey = "stowage.depth"

	// maxDepth is below the 16 parents that the kernel's client can follow.
	maxDepth = 12

	// maxSnapshots is the most that the kernel's client can read, of an image or of its parent.
	maxSnapshots = 510

	// Each clone keeps a snapshot in its parent's trash. From flattenAt on, a new clone is flattened,
	// which frees that. From refuseAt on, none is made, which leaves room for those that other nodes are making.
	flattenAt, refuseAt = 450, 500
)

// Clone goes through a snapshot that it removes at once. With the second clone
// format Ceph keeps that, and a parent that is deleted, until no clone needs them.
func (b backend) Clone(ctx context.Context, from backends.CloneSource, s backends.Spec) (backends.Volume, error) {
	if s.Labels.Unfinished != "" {
		return b.clone(ctx, from, s, refuseAt) // a job's copy is soon removed, with its snapshot
	}
	return b.clone(ctx, from, s, flattenAt)
}

// clone flattens the copy of an image that has so many snapshots.
func (b backend) clone(ctx context.Context, from backends.CloneSource, s backends.Spec, tooMany int) (backends.Volume, error) {
	return b.add(ctx, s, pending{Parent: b.imageOf(from.Volume).name}, func(draft image) error {
		if err := draft.cloneFrom(ctx, from, s, tooMany); err != nil {
			return err
		}
		return draft.setLabels(ctx, s.Labels)
	})
}

// cloneFrom makes a draft, which has its parent's labels.
func (i image) cloneFrom(ctx context.Context, from backends.CloneSource, s backends.Spec, tooMany int) error {
	parent := i.imageOf(from.Volume)
	snapshots, err := parent.snapshotsForKernel(ctx)
	if err != nil {
		return err
	}
	snapshot := parent.spec() + "@" + i.name
	err = from.Hold(func() error {
		_, err := i.rbd(ctx, "snap", "create", "--no-progress", snapshot)
		return err
	})
	if err != nil && !errors.Is(err, backends.ErrWritten) {
		return err
	}
	host.Checkpoint("captured")
	if _, err := i.rbd(ctx, "clone", "--rbd-default-clone-format=2", snapshot, i.spec()); err != nil {
		return err
	}
	if err := parent.removeSnapshot(ctx, i.name); err != nil {
		return err
	}
	if err := i.limitDepth(ctx, s.Snapshot, snapshots >= tooMany, from.Progress); err != nil {
		return err
	}
	if s.Size > from.Size {
		return i.resize(ctx, backends.RoundUp(s.Size, backends.MiB))
	}
	return nil
}

// snapshotsForKernel counts the snapshots that the kernel's client would have to read, and fails if there is no room for another.
func (i image) snapshotsForKernel(ctx context.Context) (int, error) {
	if !i.mapsInKernel() {
		return 0, nil
	}
	snapshots, err := decode[[]struct{}](i.rbd(ctx, "snap", "list", "--all", "--format=json", i.name))
	if len(snapshots) >= refuseAt {
		err = i.tooManySnapshots(len(snapshots))
	}
	return len(snapshots), err
}

func (i image) tooManySnapshots(count int) error {
	return backends.ErrConflict.Errorf("image %s has %d snapshots, and the kernel cannot map one with more than %d; remove some of its copies, or of the snapshots that `rbd snap ls --all %s` shows, or set mapper to nbd",
		i.name, count, maxSnapshots, i.spec())
}

// limitDepth relies on a clone starting with its parent's metadata. A snapshot
// is never mapped, so it may be deeper.
func (i image) limitDepth(ctx context.Context, isSnapshot, mustFlatten bool, progress func(done, total int64)) error {
	metadata, err := i.metadata(ctx)
	if err != nil {
		return err
	}
	depth, _ := strconv.Atoi(metadata[depthKey]) // absent from an image with no parent
	if depth++; mustFlatten || depth > maxDepth && !isSnapshot {
		if err := i.flatten(ctx, progress); err != nil {
			return err
		}
		depth = 0
	}
	_, err = i.rbd(ctx, "image-meta", "set", i.name, depthKey, strconv.Itoa(depth))
	return err
}

// flatten can report only that it is still at work. The tool gives up by itself if Ceph falls silent.
func (i image) flatten(ctx context.Context, progress func(done, total int64)) error {
	done := make(chan error, 1)
	go func() {
		_, err := i.rbd(ctx, "flatten", "--no-progress", i.name)
		done <- err
	}()
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(time.Second):
			if progress != nil {
				progress(0, 0)
			}
		}
	}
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
