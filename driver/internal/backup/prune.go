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

	// Unfinished counts the snapshots that failed backups had left, which go too.
	Unfinished int  `json:"unfinished"`
	DryRun     bool `json:"dryRun,omitempty"`
}

// Print writes the form for people.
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

// Prune removes those of this pool's backups, from any node, that it does not keep, and frees their space.
// It names each snapshot to restic, and so touches nobody else's.
func (r *Repository) Prune(ctx context.Context, dryRun bool) (Pruned, error) {
	l, err := r.list(ctx, "")
	// A backup whose record cannot be read would pass for an unfinished one.
	if err := cmp.Or(err, l.damage); err != nil {
		return Pruned{}, err
	}
	isOthers := func(b Backup) bool { return b.Pool != r.pool.Name }
	whole := slices.DeleteFunc(l.whole, isOthers)
	removed, unfinished := expired(whole, r.pool.Backup.Keep, time.Now()), superseded(slices.DeleteFunc(l.halves, isOthers), whole)
	result := Pruned{Removed: removed, Kept: len(whole) - len(removed), Unfinished: len(unfinished), DryRun: dryRun}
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
		err := r.runLocking(ctx, r.pool.Timeout, command{args: append([]string{"forget"}, some...), onComplaint: func(text string) {
			if strings.HasPrefix(text, "unable to remove") { // restic 0.18 says so, and still succeeds
				refused = fmt.Errorf("restic forget failed, as it does with keys that cannot delete: %s", text)
			}
		}})
		if err := cmp.Or(err, refused); err != nil {
			return result, err
		}
	}
	return result, r.runLocking(ctx, r.pool.Timeout, command{args: []string{"prune"}})
}

// expired returns those that no rule keeps. backups are oldest first. The rules count backups
// and never measure age, so a volume's newest always stays, however long the volume has been gone.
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
		// One from a clock that was wrong must not push out those that have come since.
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

// superseded returns the halves that a whole backup has followed. Any other may be in progress, or all that is left of its volume.
func superseded(halves, whole []Backup) []Backup {
	newest := map[series]time.Time{}
	for _, b := range whole {
		if b.Taken.Before(time.Now()) {
			newest[b.series()] = b.Taken
		}
	}
	return slices.DeleteFunc(halves, func(b Backup) bool { return !b.Taken.Before(newest[b.series()]) })
}
