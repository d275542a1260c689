package backup

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"stowage/driver/pool"
)

// Pruned is the report of a prune.
type Pruned struct {
	Removed []Backup `json:"removed"`
	Kept    int      `json:"kept"`

	// Unfinished counts the snapshots left by failed backups, which are also removed.
	Unfinished int  `json:"unfinished"`
	DryRun     bool `json:"dryRun,omitempty"`
}

// Print writes the report as text.
func (p Pruned) Print(w io.Writer) {
	verb := "removed"
	if p.DryRun {
		verb = "would remove"
	}
	if len(p.Removed) > 0 {
		Table(p.Removed).Print(w)
	}
	fmt.Fprintf(w, "%s %d backups and %d unfinished ones; %d stay\n", verb, len(p.Removed), p.Unfinished, p.Kept)
}

// Prune removes this pool's backups, from any node, that its retention rules do not keep, and frees their space. It
// passes restic each snapshot's ID, and so never touches anyone else's snapshots.
func (r *Repository) Prune(ctx context.Context, dryRun bool) (Pruned, error) {
	l, err := r.list(ctx, "")
	// Refuse a damaged repository: a backup whose record cannot be read would look unfinished, and be removed.
	if err := cmp.Or(err, l.damage); err != nil {
		return Pruned{}, err
	}
	isOthers := func(b Backup) bool { return b.Pool != r.pool.Name }
	complete := slices.DeleteFunc(l.complete, isOthers)
	removed, unfinished := expired(complete, r.pool.Backup.Keep, time.Now()), superseded(slices.DeleteFunc(l.partial, isOthers), complete)
	result := Pruned{Removed: removed, Kept: len(complete) - len(removed), Unfinished: len(unfinished), DryRun: dryRun}
	var ids []string
	for _, b := range slices.Concat(removed, unfinished) {
		if ids = append(ids, b.ID); b.recordID != "" && b.recordID != b.ID {
			ids = append(ids, b.recordID)
		}
	}
	if dryRun || len(ids) == 0 {
		return result, nil
	}
	const idsAtOnce = 1000
	for some := range slices.Chunk(ids, idsAtOnce) {
		var refused error
		err := r.runLocking(ctx, r.pool.Timeout, command{args: append([]string{"forget"}, some...), onStderr: func(text string) {
			if strings.HasPrefix(text, "unable to remove") { // restic 0.18 prints this, and still exits 0
				refused = fmt.Errorf("restic forget failed, as it does with keys that cannot delete: %s", text)
			}
		}})
		if err := cmp.Or(err, refused); err != nil {
			return result, err
		}
	}
	return result, r.runLocking(ctx, r.pool.Timeout, command{args: []string{"prune"}})
}

// expired returns the backups that no rule keeps. backups must be sorted oldest first. The rules count backups and
// ignore their age, so a volume's newest backup is kept however long the volume has been gone.
func expired(backups []Backup, keep pool.Keep, now time.Time) []Backup {
	unkept := []Backup{}
	if keep == (pool.Keep{}) {
		return unkept
	}
	counts := [...]int{keep.Last, keep.Hourly, keep.Daily, keep.Weekly, keep.Monthly, keep.Yearly}
	type rule struct {
		kept   int
		period string
	}
	bySeries := map[series][len(counts)]rule{}
	for _, b := range slices.Backward(backups) {
		// Keep a backup dated in the future, but do not count it, so that it does not displace those taken since.
		if b.Taken.After(now) {
			continue
		}
		t, rules, isKept := b.Taken.UTC(), bySeries[b.series()], false
		year, week := t.ISOWeek()
		for i, period := range [...]string{b.run, t.Format("2006-01-02 15"), t.Format(time.DateOnly), fmt.Sprint(year, week), t.Format("2006-01"), t.Format("2006")} {
			if rules[i].kept < counts[i] && rules[i].period != period {
				rules[i], isKept = rule{rules[i].kept + 1, period}, true
			}
		}
		if bySeries[b.series()] = rules; !isKept {
			unkept = append(unkept, b)
		}
	}
	slices.Reverse(unkept)
	return unkept
}

// superseded returns the partial backups that are older than a complete one of the same series. Any other may still be
// in progress, or be all that is left of its volume.
func superseded(partial, complete []Backup) []Backup {
	newest := map[series]time.Time{}
	for _, b := range complete {
		if b.Taken.Before(time.Now()) {
			newest[b.series()] = b.Taken
		}
	}
	return slices.DeleteFunc(partial, func(b Backup) bool { return !b.Taken.Before(newest[b.series()]) })
}
