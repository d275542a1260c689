package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// rollback is the state of one call of RollBack.
type rollback struct {
	*Engine
	backends.Rollback
	reverter backends.Reverter
	lastUse  string

	// kept is the snapshot that holds the volume's former content. It is set once the swap has happened.
	kept Snapshot
}

// RollBack returns a volume to the state of one of its snapshots. The content that it replaces is kept as a new
// snapshot, which it returns. It holds the volume's lock only before and after the slow copy, and fails if the volume
// is used in between.
func (e *Engine) RollBack(ctx context.Context, name string, progress func(done, total int64)) (kept Snapshot, err error) {
	if err := CheckName(name); err != nil {
		return kept, err
	}
	r := rollback{Engine: e}
	var ok bool
	if r.reverter, ok = e.backend.(backends.Reverter); !ok {
		if _, ok := e.backend.(backends.Cloner); !ok {
			return kept, backends.ErrInvalid.Errorf("the backend %s has no snapshots", e.pool.Kind.Name)
		}
		return kept, backends.ErrInvalid.Errorf("the backend %s cannot replace a volume in one step; give provision the option fromSnapshot, and use the new volume", e.pool.Kind.Name)
	}
	if _, err := e.checkDiskIdentity(ctx); err != nil {
		return kept, err
	}
	if r.Snapshot, err = e.lookup(ctx, snapshotPrefix+name); err != nil {
		return kept, err
	}
	volume := r.Snapshot.Labels.Origin
	if isPreProvisioned(volume) {
		return kept, backends.ErrDenied.Errorf("Stowage replaces only what it created, and not %s; give provision the option fromSnapshot, and use the new volume", backends.Quote(volume))
	}
	r.DraftKey = e.keyOf(rollbackPrefix + volume)
	err = e.withLockAndRelease(ctx, r.DraftKey, func(ctx context.Context, draft *lockedVolume) error {
		done, err := draft.markLongCall()
		if err != nil {
			return err
		}
		defer done()
		// Clean up first, because that may complete an earlier rollback that was killed after its swap.
		if err := draft.cleanLeftovers(ctx); err != nil {
			return err
		}
		if err := e.withLockAndRelease(ctx, e.keyOf(volume), r.begin); err != nil {
			return err
		}
		if err := draft.setMark(dirtyMark, ""); err != nil { // so that release removes the draft
			return err
		}
		progress(0, 0)
		if err = r.reverter.Draft(ctx, r.Rollback, progress); err == nil {
			host.Checkpoint("rollback-drafted")
			progress(0, 0)
			err = r.finish(ctx, draft)
		}
		return asErrNoSpace(err)
	})
	if err != nil && r.kept.Name != "" {
		err = fmt.Errorf("the volume is rolled back, and once `stowage gc` has run, what it held is the snapshot %q: %w", r.kept.Name, err)
	}
	return r.kept, err
}

// begin refuses a rollback that could never succeed, and notes the volume's state for checkUnchanged.
func (r *rollback) begin(ctx context.Context, lv *lockedVolume) (err error) {
	s := snapshotOf(r.Snapshot)
	restore := fmt.Sprintf(`stowage provision '{"name": "%s", "fromSnapshot": "%s"}'`, s.Volume, s.Name)
	if s.Block {
		restore = strings.Replace(restore, "}", `, "volumeMode": "Block"}`, 1)
	}
	if r.Volume, err = lv.lookup(ctx, s.Volume); errors.Is(err, backends.ErrNotFound) {
		return backends.ErrNotFound.Errorf("volume %q, of which %q is a snapshot, is gone; `%s` makes it again", s.Volume, s.Name, restore)
	} else if err != nil {
		return err
	}
	now, then := r.Volume.Labels, r.Snapshot.Labels
	switch {
	case now.Lineage != then.Lineage || now.FSID != then.FSID || now.FSType != then.FSType:
		return backends.ErrConflict.Errorf("snapshot %q is of an earlier volume named %q, and this one may be somebody else's; restore it under another name, or remove this volume and run `%s`", s.Name, s.Volume, restore)
	case r.Volume.Size < s.Size:
		return backends.ErrConflict.Errorf("snapshot %q has %s, and volume %q only %s; grow the volume first", s.Name, backends.FormatSize(s.Size), s.Volume, backends.FormatSize(r.Volume.Size))
	case now.Setup == backends.Formatting:
		return backends.ErrConflict.Errorf("%q is half formatted; mount it once, and try again", s.Volume)
	}
	if err := cmp.Or(checkInitState(now), checkInitState(then), lv.requireUnused(ctx)); err != nil {
		return err
	}
	r.lastUse, err = r.reverter.LastUse(ctx, r.Volume)
	return err
}

// finish swaps the draft with the volume, and keeps the old content under the first undoName that is free.
func (r *rollback) finish(ctx context.Context, draft *lockedVolume) (err error) {
	for n := 1; r.kept.Name == "" && err == nil; n++ {
		name := snapshotPrefix + undoName(snapshotOf(r.Snapshot).Name, n)
		err = r.withLockAndRelease(ctx, r.keyOf(name), func(ctx context.Context, lv *lockedVolume) error {
			if _, err := lv.lookup(ctx, name); !errors.Is(err, backends.ErrNotFound) {
				return err
			}
			spec := backends.Spec{Key: lv.key, Labels: backends.Labels{Name: name, Origin: r.Volume.Labels.Name}, Snapshot: true}
			return asErrNoSpace(lv.withDirtyMark(func() error {
				err := lv.withLockAndRelease(ctx, r.Volume.Key, func(ctx context.Context, volume *lockedVolume) error { return asErrNoSpace(r.swap(ctx, volume, spec)) })
				if err != nil {
					return err
				}
				host.Checkpoint("swapped")
				return draft.cleanLeftovers(ctx)
			}))
		})
	}
	return err
}

// undoName returns the name SNAPSHOT.undo-N. It replaces such a suffix if there is one, so that names do not get longer
// when a rollback is itself undone.
func undoName(snapshot string, n int) string {
	stem, suffix := regexp.MustCompile(`\.undo-\d+$`).ReplaceAllString(snapshot, ""), fmt.Sprint(".undo-", n)
	return stem[:min(len(stem), maxNameLength-len(suffix))] + suffix
}

// swap has the backend exchange the draft and the volume. It reads the labels again, because the owner or the claim may
// have changed during the copy.
func (r *rollback) swap(ctx context.Context, lv *lockedVolume, kept backends.Spec) error {
	if err := lv.requireUnused(ctx); err != nil {
		return fmt.Errorf("nothing was rolled back: %w", err)
	}
	now, err := lv.lookup(ctx, r.Volume.Labels.Name)
	if err != nil {
		return err
	}
	if kept, err = cloneSpec(kept, now, lv.pool.Kind.Block); err != nil {
		return err
	}
	s := backends.Swap{Labels: rolledBack(now, r.Snapshot), Kept: kept, Check: func() error { return r.checkUnchanged(ctx, now.Labels) }}
	return lv.withDirtyMark(func() error {
		err := r.reverter.Swap(ctx, r.Rollback, s)
		if err == nil {
			r.kept = snapshotOf(backends.Volume{Size: kept.Size, Labels: kept.Labels})
		}
		return err
	})
}

// checkUnchanged fails if the volume has been used, or the snapshot replaced, since begin.
func (r *rollback) checkUnchanged(ctx context.Context, labels backends.Labels) error {
	now, err := r.lookup(ctx, labels.Name)
	if err != nil {
		return err
	}
	lastUse, err := r.reverter.LastUse(ctx, now)
	if err != nil {
		return fmt.Errorf("nothing was rolled back: %w", err)
	}
	if lastUse != r.lastUse || now.Size != r.Volume.Size || now.Labels != labels {
		return backends.ErrInUse.Errorf("nothing was rolled back: volume %q was used or changed while the snapshot was being copied; keep its pods stopped, and try again", labels.Name)
	}
	snapshot, err := r.lookup(ctx, r.Snapshot.Labels.Name)
	if err == nil && snapshot != r.Snapshot {
		return backends.ErrConflict.Errorf("nothing was rolled back: snapshot %q was replaced while it was being copied", snapshotOf(snapshot).Name)
	}
	return err
}

// rolledBack returns the labels that a volume has after a rollback. Those that describe the filesystem come from the
// snapshot, and those that describe ownership stay.
func rolledBack(v, snapshot backends.Volume) backends.Labels {
	l, then := v.Labels, snapshot.Labels
	l.Setup, l.Resizing, l.GrowthLimit = then.Setup, then.Resizing, 0
	// Clear Mounted if the snapshot is Blank, because a blank device that is marked as used is never formatted.
	isBlank := then.Setup == backends.Blank
	l.Mounted = then.Mounted || l.Mounted && !isBlank
	l.Growing = !isBlank && !l.IsBlock() && (then.Growing || v.Size > snapshot.Size)
	return l
}
