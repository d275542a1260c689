package engine

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"stowage/backends"
)

// Snapshot is a point-in-time copy of a volume. Its name is unique in the pool, and it outlives the volume.
type Snapshot struct {
	Name, Volume string
	Size         int64
	Taken        time.Time

	// Claim is the claim that had the volume when the snapshot was taken, if any.
	Claim string

	// Block is set for a snapshot of a raw block volume.
	Block bool
}

func snapshotOf(v backends.Volume) Snapshot {
	return Snapshot{Name: strings.TrimPrefix(v.Labels.Name, snapshotPrefix), Volume: v.Labels.Origin, Size: v.Size, Taken: time.Unix(v.Labels.Copied, 0).UTC(), Claim: v.Labels.Claim, Block: v.Labels.IsBlock()}
}

// TakeSnapshot takes a snapshot of a volume. It refuses a name that is in use, even by a snapshot of the same volume,
// because the caller would mistake the old data for the current.
func (e *Engine) TakeSnapshot(ctx context.Context, volume, name string, progress func(done, total int64)) (Snapshot, error) {
	return e.takeSnapshot(ctx, volume, name, false, progress)
}

// EnsureSnapshot is an idempotent TakeSnapshot, for callers that retry, as CSI does. If a snapshot of the same volume
// already has the name, it returns that.
func (e *Engine) EnsureSnapshot(ctx context.Context, volume, name string, progress func(done, total int64)) (Snapshot, error) {
	return e.takeSnapshot(ctx, volume, name, true, progress)
}

func (e *Engine) takeSnapshot(ctx context.Context, volume, name string, reuse bool, progress func(done, total int64)) (taken Snapshot, err error) {
	if err := errors.Join(checkFullName(volume), CheckName(name)); err != nil {
		return taken, err
	}
	if err := e.releaseCloneSource(ctx, volume); err != nil {
		return taken, err
	}
	fullName := snapshotPrefix + name
	err = e.withLockAndRelease(ctx, e.keyOf(fullName), func(ctx context.Context, lv *lockedVolume) error {
		v, err := lv.lookup(ctx, fullName)
		if err == nil && (!reuse || v.Labels.Origin != volume) {
			old := snapshotOf(v)
			return backends.ErrConflict.Errorf("snapshot %q exists, taken of %q at %s; use another name, or remove it first", name, old.Volume, old.Taken.Format(time.RFC3339))
		}
		if errors.Is(err, backends.ErrNotFound) {
			v, err = lv.clone(ctx, backends.Spec{Key: lv.key, Labels: backends.Labels{Name: fullName, Origin: volume}, Snapshot: true}, progress)
		}
		taken = snapshotOf(v)
		return err
	})
	return taken, err
}

// Snapshots returns the pool's snapshots, oldest first. If some cannot be read, it returns the others together with an
// error.
func (e *Engine) Snapshots(ctx context.Context) (snapshots []Snapshot, err error) {
	volumes, err := e.Contents(ctx)
	for _, v := range volumes {
		if isSnapshot(v.Labels.Name) {
			snapshots = append(snapshots, snapshotOf(v))
		}
	}
	slices.SortStableFunc(snapshots, func(a, b Snapshot) int { return a.Taken.Compare(b.Taken) })
	return snapshots, err
}

// DeleteSnapshot deletes a snapshot, which does not affect the volumes that were made from it. If the snapshot is
// missing, it removes whatever a killed call left of it, and returns ErrNotFound.
func (e *Engine) DeleteSnapshot(ctx context.Context, name string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	return e.withLockAndRelease(ctx, e.keyOf(snapshotPrefix+name), func(ctx context.Context, lv *lockedVolume) error {
		_, missing := lv.lookup(ctx, snapshotPrefix+name)
		if missing != nil && !errors.Is(missing, backends.ErrNotFound) {
			return missing
		}
		if err := lv.delete(ctx); err != nil {
			return err
		}
		return missing
	})
}
