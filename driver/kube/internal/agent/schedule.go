package agent

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
	"time"

	"stowage/driver/internal/backup"
)

// schedule says when a pool's volumes are due for a backup on one node. Each has its own
// moment in every period, which comes from its name and so is the same after a restart.
type schedule struct {
	// seed keeps nodes that have volumes of one name from starting together.
	seed  string
	every time.Duration

	// By volume: when its last backup was taken, when it was first seen, and when to try it again.
	last, seen, retry map[string]time.Time

	// pruned is the last attempt, or else the agent's start.
	pruned time.Time
}

func newSchedule(seed string) schedule {
	return schedule{seed: seed, last: map[string]time.Time{}, seen: map[string]time.Time{}, retry: map[string]time.Time{}, pruned: time.Now()}
}

// track forgets all other volumes, and what was noted while the clock was ahead.
func (s schedule) track(volumes []string, now time.Time) {
	for _, times := range []map[string]time.Time{s.last, s.seen, s.retry} {
		maps.DeleteFunc(times, func(volume string, t time.Time) bool {
			return !slices.Contains(volumes, volume) || backup.IsFuture(t, now)
		})
	}
	for _, volume := range volumes {
		if s.seen[volume].IsZero() {
			s.seen[volume] = now
		}
	}
}

// due gives a volume its first backup within the hour. One that was missed is due at once.
func (s schedule) due(volume string) time.Time {
	due := s.momentAfter(s.last[volume], s.every, volume)
	if s.last[volume].IsZero() {
		due = s.momentAfter(s.seen[volume], min(s.every, time.Hour), volume)
	}
	if s.retry[volume].After(due) {
		return s.retry[volume]
	}
	return due
}

func (s schedule) failed(volume string, now time.Time) {
	s.retry[volume] = now.Add(min(s.every, 15*time.Minute))
}

// pruneDue is seldom, since a prune locks the repository against every node.
func (s schedule) pruneDue() time.Time {
	if now := time.Now(); backup.IsFuture(s.pruned, now) {
		return now
	}
	return s.momentAfter(s.pruned, min(4*s.every, 24*time.Hour), "")
}

func (s schedule) momentAfter(t time.Time, period time.Duration, name string) time.Time {
	digest := sha256.Sum256([]byte(s.seed + "/" + name))
	offset := time.Duration(binary.BigEndian.Uint64(digest[:]) % uint64(period))
	return t.Add(-offset).Truncate(period).Add(period + offset)
}
