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

// rollback is one call of RollBack.
type rollback struct {
	*Engine
	backends.Rollback
	reverter backends.Reverter
	lastUse  string

	// kept is set once the volume has been swapped.
	kept Snapshot
}

// RollBack puts a snapshot's volume back to that state, and returns the snapshot in which it has kept
// what it replaced. It has the volume's lock only before and after the copy, and fails if the volume is used in between.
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
	if _, err := e.checkDisk(ctx); err != nil {
		return kept, err
	}
	if r.Snapshot, err = e.lookup(ctx, snapshotPrefix+name); err != nil {
		return kept, err
	}
	volume := r.Snapshot.Labels.Origin
	if isBorrowed(volume) {
		return kept, backends.ErrDenied.Errorf("Stowage replaces only what it created, and not %s; give provision the option fromSnapshot, and use the new volume", backends.Quote(volume))
	}
	r.DraftKey = e.keyOf(rollbackPrefix + volume)
	err = e.change(ctx, r.DraftKey, func(ctx context.Context, draft *held) error {
		done, err := draft.announceLongCall()
		if err != nil {
			return err
		}
		defer done()
		// The sweep comes first, since it may finish a rollback that was killed.
		if err := draft.sweep(ctx); err != nil {
			return err
		}
		if err := e.change(ctx, e.keyOf(volume), r.begin); err != nil {
			return err
		}
		if err := draft.setMark(untidyMark, ""); err != nil { // so that the release sweeps
			return err
		}
		progress(0, 0)
		if err = r.reverter.Draft(ctx, r.Rollback, progress); err == nil {
			host.Checkpoint("rollback-drafted")
			progress(0, 0)
			err = r.finish(ctx, draft)
		}
		return refuseIfFull(err)
	})
	if err != nil && r.kept.Name != "" {
		err = fmt.Errorf("the volume is rolled back, and once `stowage gc` has run, what it held is the snapshot %q: %w", r.kept.Name, err)
	}
	return r.kept, err
}

// begin refuses what could never succeed, and notes how the volume stands.
func (r *rollback) begin(ctx context.Context, h *held) (err error) {
	s := snapshotOf(r.Snapshot)
	restore := fmt.Sprintf(`stowage provision '{"name": "%s", "fromSnapshot": "%s"}'`, s.Volume, s.Name)
	if s.Block {
		restore = strings.Replace(restore, "}", `, "volumeMode": "Block"}`, 1)
	}
	if r.Volume, err = h.lookup(ctx, s.Volume); errors.Is(err, backends.ErrNotFound) {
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
	if err := cmp.Or(checkSetup(now), checkSetup(then), h.requireUnused(ctx)); err != nil {
		return err
	}
	r.lastUse, err = r.reverter.LastUse(ctx, r.Volume)
	return err
}

// finish swaps the draft in, and keeps the old volume under the first name that is free.
func (r *rollback) finish(ctx context.Context, draft *held) (err error) {
	for n := 1; r.kept.Name == "" && err == nil; n++ {
		name := snapshotPrefix + undoName(snapshotOf(r.Snapshot).Name, n)
		err = r.change(ctx, r.keyOf(name), func(ctx context.Context, h *held) error {
			if _, err := h.lookup(ctx, name); !errors.Is(err, backends.ErrNotFound) {
				return err
			}
			spec := backends.Spec{Key: h.key, Labels: backends.Labels{Name: name, Origin: r.Volume.Labels.Name}, Snapshot: true}
			return refuseIfFull(h.untidily(func() error {
				err := h.change(ctx, r.Volume.Key, func(ctx context.Context, volume *held) error { return refuseIfFull(r.swap(ctx, volume, spec)) })
				if err != nil {
					return err
				}
				host.Checkpoint("swapped")
				return draft.sweep(ctx)
			}))
		})
	}
	return err
}

// undoName starts as the snapshot's name does, and does not grow when an undoing is undone.
func undoName(snapshot string, n int) string {
	stem, suffix := regexp.MustCompile(`\.undo-\d+$`).ReplaceAllString(snapshot, ""), fmt.Sprint(".undo-", n)
	return stem[:min(len(stem), maxNameLength-len(suffix))] + suffix
}

// swap goes by the labels of this moment, since the owner or the claim may have changed during the copy.
func (r *rollback) swap(ctx context.Context, h *held, kept backends.Spec) error {
	if err := h.requireUnused(ctx); err != nil {
		return fmt.Errorf("nothing was rolled back: %w", err)
	}
	now, err := h.lookup(ctx, r.Volume.Labels.Name)
	if err != nil {
		return err
	}
	if kept, err = inherit(kept, now, h.pool.Kind.Block); err != nil {
		return err
	}
	s := backends.Swap{Labels: rolledBack(now, r.Snapshot), Kept: kept, Check: func() error { return r.checkUnchanged(ctx, now.Labels) }}
	return h.untidily(func() error {
		err := r.reverter.Swap(ctx, r.Rollback, s)
		if err == nil {
			r.kept = snapshotOf(backends.Volume{Size: kept.Size, Labels: kept.Labels})
		}
		return err
	})
}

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

// rolledBack takes from the snapshot the labels that describe the filesystem. Those that say whose the volume is stay.
func rolledBack(v, snapshot backends.Volume) backends.Labels {
	l, then := v.Labels, snapshot.Labels
	l.Setup, l.Resizing, l.GrowthLimit = then.Setup, then.Resizing, 0
	// A blank device that counted as used would never be formatted.
	isBlank := then.Setup == backends.Blank
	l.Mounted = then.Mounted || l.Mounted && !isBlank
	l.Growing = !isBlank && !l.IsBlock() && (then.Growing || v.Size > snapshot.Size)
	return l
}
