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

// lockLife is how long restic heeds a lock that is not renewed.
const lockLife = 30 * time.Minute

// runLocking is for a command that locks the repository, and waits so long for that. restic never
// removes a lock unasked. `restic unlock` removes only the stale ones: those of this machine's
// dead processes, and those that nobody has renewed for half an hour.
func (r *Repository) runLocking(ctx context.Context, patience time.Duration, c command) error {
	const longestPause = 30 * time.Second
	deadline := time.Now().Add(patience)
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

// unlock does nothing while a lock names a process of this machine that is not restic, as one may after
// a reboot. restic finds out whether that process is alive by sending it SIGHUP, which would end it.
func (r *Repository) unlock(ctx context.Context) error {
	hostname, err := os.Hostname()
	if err != nil {
		return err
	}
	var ids bytes.Buffer
	if err := r.run(ctx, command{args: []string{"list", "--no-lock", "locks"}, stdout: &ids, isBrief: true}); err != nil {
		return err
	}
	for id := range strings.FieldsSeq(ids.String()) {
		var text bytes.Buffer
		var lock struct {
			Time     time.Time `json:"time"`
			Hostname string    `json:"hostname"`
			PID      int       `json:"pid"`
		}
		// A lock that cannot be read has most often just gone, and names no process to restic either.
		if r.run(ctx, command{args: []string{"cat", "--no-lock", "--", "lock", id}, stdout: &text, isBrief: true}) != nil || json.Unmarshal(text.Bytes(), &lock) != nil {
			continue
		}
		name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", lock.PID))
		if isAlive := err == nil; isAlive && lock.Hostname == hostname && time.Since(lock.Time) <= lockLife && !bytes.HasPrefix(name, []byte("restic")) {
			return nil
		}
	}
	return r.run(ctx, command{args: []string{"unlock"}, isBrief: true})
}
