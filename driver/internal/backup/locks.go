package backup

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
)

// lockLife is how long a restic lock stays valid without being renewed.
const lockLife = 30 * time.Minute

// runLocking runs a command that locks the repository, and retries for up to timeout while another holds the lock.
// restic never removes a lock by itself, so this runs `restic unlock` between attempts. That removes only stale locks:
// those of dead processes on this machine, and those not renewed for lockLife.
func (r *Repository) runLocking(ctx context.Context, timeout time.Duration, c command) error {
	const longestPause = 30 * time.Second
	deadline := time.Now().Add(timeout)
	for pause := time.Duration(0); ; pause = min(2*pause+time.Second, longestPause) {
		err := r.run(ctx, c)
		if !errors.Is(err, errLocked) || pause > 0 && time.Now().After(deadline) {
			return err
		}
		if r.OnLocked != nil {
			r.OnLocked()
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
		if err := r.unlock(ctx); err != nil {
			return err
		}
	}
}

// unlock runs `restic unlock`, unless a lock names a live process on this machine that is not restic, as can happen
// after a reboot. restic tests whether that process is alive by sending it SIGHUP, which would kill it.
func (r *Repository) unlock(ctx context.Context) error {
	hostname, err := os.Hostname()
	if err != nil {
		return err
	}
	var ids bytes.Buffer
	if err := r.run(ctx, command{args: []string{"list", "--no-lock", "locks"}, stdout: &ids, isShort: true}); err != nil {
		return err
	}
	for id := range strings.FieldsSeq(ids.String()) {
		var text bytes.Buffer
		var lock struct {
			Time     time.Time `json:"time"`
			Hostname string    `json:"hostname"`
			PID      int       `json:"pid"`
		}
		// Skip a lock that cannot be read. It has most likely just been removed, and restic could not get a process ID
		// from it either.
		if r.run(ctx, command{args: []string{"cat", "--no-lock", "--", "lock", id}, stdout: &text, isShort: true}) != nil || json.Unmarshal(text.Bytes(), &lock) != nil {
			continue
		}
		name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", lock.PID))
		if isAlive := err == nil; isAlive && lock.Hostname == hostname && time.Since(lock.Time) <= lockLife && !bytes.HasPrefix(name, []byte("restic")) {
			return nil
		}
	}
	return r.run(ctx, command{args: []string{"unlock"}, isShort: true})
}
