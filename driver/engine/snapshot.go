package engine

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"stowage/backends"
)

// Snapshot is a volume as it once was. Its name is the pool's to give out, and
// it outlives the volume.
type Snapshot struct {
	Name, Volume string
	Size         int64
	Taken        time.Time

	// Claim is the one that had the volume then, if any.
	Claim string

	// Block is set for a snapshot of a raw block volume.
	Block bool
}

func snapshotOf(v backends.Volume) Snapshot {
	return Snapshot{Name: strings.TrimPrefix(v.Labels.Name, snapshotPrefix), Volume: v.Labels.Origin, Size: v.Size, Taken: time.Unix(v.Labels.Copied, 0).UTC(), Claim: v.Labels.Claim, Block: v.Labels.IsBlock()}
}

// TakeSnapshot refuses a name that is taken, even by a snapshot of the same
// volume: the caller would believe that it had today's data.
func (e *Engine) TakeSnapshot(ctx context.Context, volume, name string, progress func(done, total int64)) (Snapshot, error) {
	return e.takeSnapshot(ctx, volume, name, false, progress)
}

// EnsureSnapshot is TakeSnapshot for a caller that repeats its calls. It returns a snapshot of the same volume that has the name already.
func (e *Engine) EnsureSnapshot(ctx context.Context, volume, name string, progress func(done, total int64)) (Snapshot, error) {
	return e.takeSnapshot(ctx, volume, name, true, progress)
}

func (e *Engine) takeSnapshot(ctx context.Context, volume, name string, reuse bool, progress func(done, total int64)) (taken Snapshot, err error) {
	if err := errors.Join(checkFullName(volume), CheckName(name)); err != nil {
		return taken, err
	}
	if err := e.releaseOrigin(ctx, volume); err != nil {
		return taken, err
	}
	fullName := snapshotPrefix + name
	err = e.change(ctx, e.keyOf(fullName), func(ctx context.Context, h *held) error {
		v, err := h.lookup(ctx, fullName)
		if err == nil && (!reuse || v.Labels.Origin != volume) {
			old := snapshotOf(v)
			return backends.ErrConflict.Errorf("snapshot %q exists, taken of %q at %s; use another name, or remove it first", name, old.Volume, old.Taken.Format(time.RFC3339))
		}
		if errors.Is(err, backends.ErrNotFound) {
			v, err = h.clone(ctx, backends.Spec{Key: h.key, Labels: backends.Labels{Name: fullName, Origin: volume}, Snapshot: true}, progress)
		}
		taken = snapshotOf(v)
		return err
	})
	return taken, err
}

// Snapshots returns the pool's, oldest first. If some cannot be read, it
// returns the others together with an error.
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

// DeleteSnapshot leaves whole the volumes that were made from it. For one that
// is missing it returns ErrNotFound, having removed whatever a killed call left of it.
func (e *Engine) DeleteSnapshot(ctx context.Context, name string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	return e.change(ctx, e.keyOf(snapshotPrefix+name), func(ctx context.Context, h *held) error {
		_, missing := h.lookup(ctx, snapshotPrefix+name)
		if missing != nil && !errors.Is(missing, backends.ErrNotFound) {
			return missing
		}
		if err := h.delete(ctx); err != nil {
			return err
		}
		return missing
	})
}
