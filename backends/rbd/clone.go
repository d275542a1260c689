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
	// depthKey, in an image's metadata, is the length of its chain of parents.
	depthKey = "stowage.depth"

	// maxDepth is below the 16 parents that the kernel's client can follow.
	maxDepth = 12

	// maxSnapshots is the most that the kernel's client can read, of an image or of its parent.
	maxSnapshots = 510

	// Each clone keeps a snapshot of its parent, in the trash. Once the parent has flattenAt snapshots,
	// a new clone is flattened, which frees its snapshot. At refuseAt, cloning is refused. That is
	// below maxSnapshots to leave room for the clones that other nodes are making at the same time.
	flattenAt, refuseAt = 450, 500
)

// Clone takes a snapshot, clones it, and removes the snapshot at once. With clone format 2,
// Ceph keeps a removed snapshot, and even a deleted parent, for as long as a clone needs it.
func (b backend) Clone(ctx context.Context, from backends.CloneSource, s backends.Spec) (backends.Volume, error) {
	if s.Labels.Unfinished != "" {
		return b.clone(ctx, from, s, refuseAt) // an export's temporary copy is soon removed, so it is not worth flattening
	}
	return b.clone(ctx, from, s, flattenAt)
}

// clone flattens the copy if its parent has flattenThreshold snapshots or more.
func (b backend) clone(ctx context.Context, from backends.CloneSource, s backends.Spec, flattenThreshold int) (backends.Volume, error) {
	return b.add(ctx, s, pending{Parent: b.imageOf(from.Volume).name}, func(draft image) error {
		if err := draft.cloneFrom(ctx, from, s, flattenThreshold); err != nil {
			return err
		}
		return draft.setLabels(ctx, s.Labels)
	})
}

// cloneFrom creates the draft i as a clone. It starts with its parent's metadata, labels included.
func (i image) cloneFrom(ctx context.Context, from backends.CloneSource, s backends.Spec, flattenThreshold int) error {
	parent := i.imageOf(from.Volume)
	snapshots, err := parent.checkSnapshotCount(ctx)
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
	if err := i.limitDepth(ctx, s.Snapshot, snapshots >= flattenThreshold, from.Progress); err != nil {
		return err
	}
	if s.Size > from.Size {
		return i.resize(ctx, backends.RoundUp(s.Size, backends.MiB))
	}
	return nil
}

// checkSnapshotCount returns how many snapshots the image has, and fails if the kernel's client
// has no room for another. It returns zero for the other mappers, which have no such limit.
func (i image) checkSnapshotCount(ctx context.Context) (int, error) {
	if !i.mapsInKernel() {
		return 0, nil
	}
	snapshots, err := decodeJSON[[]struct{}](i.rbd(ctx, "snap", "list", "--all", "--format=json", i.name))
	if len(snapshots) >= refuseAt {
		err = i.errTooManySnapshots(len(snapshots))
	}
	return len(snapshots), err
}

func (i image) errTooManySnapshots(count int) error {
	return backends.ErrConflict.Errorf("image %s has %d snapshots, and the kernel cannot map one with more than %d; remove some of its copies, or of the snapshots that `rbd snap ls --all %s` shows, or set mapper to nbd",
		i.name, count, maxSnapshots, i.spec())
}

// limitDepth flattens a new clone if its chain of parents is too long for the kernel, and records
// its depth. The clone has inherited its parent's depth with the metadata. A snapshot is
// never mapped, so it may be deeper.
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

// flatten copies the parents' data into the image. It reports progress every second, with no
// figures, to keep the call alive. That cannot go on for ever: rbd gives up if Ceph falls silent.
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
		return ignoreNotFound(err)
	}
	return nil
}

// removeDraftSnapshots removes the snapshots that other nodes have left by dying during a clone.
func (i image) removeDraftSnapshots(ctx context.Context) error {
	snapshots, err := decodeJSON[[]struct{ Name string }](i.rbd(ctx, "snap", "list", "--format=json", i.name))
	for _, snapshot := range snapshots {
		if err == nil && strings.HasPrefix(snapshot.Name, draftPrefix) {
			err = i.removeSnapshot(ctx, snapshot.Name)
		}
	}
	return err
}
