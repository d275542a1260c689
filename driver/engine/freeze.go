package engine

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"time"

	"stowage/backends"
	"stowage/driver/host"
)

const (
	// freezeShare is the part of the pool's timeout, one in so many, for which a copy may keep writers waiting.
	freezeShare = 4

	// slowCopyRest is how long a volume is spared after a copy has frozen it in vain.
	slowCopyRest = time.Hour
)

func (e *Engine) freezeLimit() time.Duration { return e.pool.Timeout / freezeShare }

// checkCopyCanEnd keeps the retries of a copy that takes too long from freezing the volume again and again.
func (h *held) checkCopyCanEnd() error {
	tried, _ := time.ParseDuration(h.readMark(slowCopyMark))
	info, err := os.Stat(h.markPath(slowCopyMark))
	if err != nil || tried < h.freezeLimit() || time.Since(info.ModTime()) > slowCopyRest {
		return nil //nolint:nilerr // there is no mark
	}
	return backends.ErrInvalid.Errorf("a recent copy kept the volume's writers waiting for %s and still did not finish, so none is tried for an hour; stop its pods for the copy, or raise timeout in pool.yaml", tried)
}

// whileFrozen runs op while the volume's writers wait.
func (s *staged) whileFrozen(ctx context.Context, op func() error) error {
	// What is written now need not be written while they wait.
	if err := host.Flush(s.dir); err != nil {
		return err
	}
	if err := s.setMark(frozenMark, ""); err != nil {
		return err
	}
	brief, cancel := context.WithTimeout(ctx, s.freezeLimit())
	defer cancel()
	err := host.WhileFrozen(brief, s.dir, op)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.Join(fmt.Errorf("a copy may freeze a volume for %s: %w", s.freezeLimit(), err), s.setMark(slowCopyMark, s.freezeLimit().String()))
	}
	return errors.Join(err, s.clearMarks(frozenMark))
}

// thawAbandoned is for a copy that was killed together with its guard. It comes
// before any unmount, after which nothing could reach the filesystem to thaw it.
func (h *held) thawAbandoned(ctx context.Context) error {
	if !h.hasMark(frozenMark) {
		return nil
	}
	uses, err := h.uses(h.key)
	dirs := []string{h.path(stagingDir, h.key)}
	for _, u := range uses {
		dirs = append(dirs, u.Dir)
	}
	for _, dir := range dirs {
		if mounted, _ := host.IsMountPoint(dir); mounted {
			err = errors.Join(err, h.thaw(ctx, dir))
		}
	}
	if err != nil {
		return err
	}
	return h.clearMarks(frozenMark)
}

// thawIfAbandoned thaws the volume through its mount at dir, unless a pod has it
// elsewhere. A backup hook that froze it has then gone with its pod.
func (h *held) thawIfAbandoned(ctx context.Context, dir string) {
	if mounted, _ := host.IsMountPoint(dir); !mounted || !h.pool.Kind.Block {
		return // it would be the node's own filesystem
	}
	uses, err := h.uses(h.key)
	if err != nil || slices.ContainsFunc(uses, func(u use) bool { return u.Block || u.mounted && !u.Staged && !u.Job && u.id != targetID(dir) }) {
		return
	}
	if err := h.thaw(ctx, dir); err != nil {
		log.Printf("%s may be frozen: %v", h.key, err)
	}
}

// thaw waits for the filesystem's lock, which the kernel holds while it writes the volume out.
func (h *held) thaw(ctx context.Context, dir string) error {
	return h.unsticking(ctx, func() error { return host.Thaw(dir) })
}
