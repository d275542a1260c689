package agent

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
	"time"

	"stowage/driver/internal/backup"
)

// schedule says when a pool's volumes are due for a backup on one node. Each volume has a fixed offset within the
// period. It is a hash of the volume's name, so backups are spread out and keep their times across restarts.
type schedule struct {
	// seed goes into the hash, so that volumes of the same name on different nodes are not backed up at the same time.
	seed  string
	every time.Duration

	// These hold, for each volume, when it was last backed up, when it was first seen, and when to retry a failed
	// backup.
	last, seen, retry map[string]time.Time

	// pruned is the time of the last prune attempt, or of the agent's start if there has been none.
	pruned time.Time
}

func newSchedule(seed string) schedule {
	return schedule{seed: seed, last: map[string]time.Time{}, seen: map[string]time.Time{}, retry: map[string]time.Time{}, pruned: time.Now()}
}

// track sets the volumes to schedule and forgets all others. It also discards times in the future, which were recorded
// while the clock was wrong.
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

// due returns the time of a volume's next backup. The first comes within an hour, and one that was missed is due at
// once.
func (s schedule) due(volume string) time.Time {
	due := s.nextSlot(s.last[volume], s.every, volume)
	if s.last[volume].IsZero() {
		due = s.nextSlot(s.seen[volume], min(s.every, time.Hour), volume)
	}
	if s.retry[volume].After(due) {
		return s.retry[volume]
	}
	return due
}

func (s schedule) failed(volume string, now time.Time) {
	s.retry[volume] = now.Add(min(s.every, 15*time.Minute))
}

// pruneDue returns the time of the next prune. Prunes are infrequent, because each locks the repository against all
// nodes.
func (s schedule) pruneDue() time.Time {
	if now := time.Now(); backup.IsFuture(s.pruned, now) {
		return now
	}
	return s.nextSlot(s.pruned, min(4*s.every, 24*time.Hour), "")
}

// nextSlot returns the first time after t that lies at name's offset within period.
func (s schedule) nextSlot(t time.Time, period time.Duration, name string) time.Time {
	digest := sha256.Sum256([]byte(s.seed + "/" + name))
	offset := time.Duration(binary.BigEndian.Uint64(digest[:]) % uint64(period))
	return t.Add(-offset).Truncate(period).Add(period + offset)
}
