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
	// A copy may block a volume's writers for the pool's timeout divided by freezeLimitDivisor.
	freezeLimitDivisor = 4

	// freezeBackoff is how long a volume is not frozen again after a copy ran out of time while it was frozen.
	freezeBackoff = time.Hour
)

func (e *Engine) freezeLimit() time.Duration { return e.pool.Timeout / freezeLimitDivisor }

// checkFreezeBackoff refuses to freeze a volume whose copy recently ran out of time, unless the limit has been raised
// since. Otherwise every retry would block its writers again, and fail again.
func (lv *lockedVolume) checkFreezeBackoff() error {
	tried, _ := time.ParseDuration(lv.readMark(slowCopyMark))
	info, err := os.Stat(lv.markPath(slowCopyMark))
	if err != nil || tried < lv.freezeLimit() || time.Since(info.ModTime()) > freezeBackoff {
		return nil //nolint:nilerr // there is no mark
	}
	return backends.ErrInvalid.Errorf("a recent copy froze the volume for %s and still did not finish, so none is tried for an hour; stop its pods for the copy, or raise timeout in pool.yaml", tried)
}

// whileFrozen runs op with the volume's filesystem frozen, for at most freezeLimit.
func (w *workMount) whileFrozen(ctx context.Context, op func() error) error {
	// Flush first, so that there is less to write out while the writers are blocked.
	if err := host.Flush(w.dir); err != nil {
		return err
	}
	if err := w.setMark(frozenMark, ""); err != nil {
		return err
	}
	shortCtx, cancel := context.WithTimeout(ctx, w.freezeLimit())
	defer cancel()
	err := host.WhileFrozen(shortCtx, w.dir, op)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.Join(fmt.Errorf("a copy may freeze a volume for %s: %w", w.freezeLimit(), err), w.setMark(slowCopyMark, w.freezeLimit().String()))
	}
	return errors.Join(err, w.clearMarks(frozenMark))
}

// thawAfterKilledCopy thaws a volume that was left frozen because a copy was killed together with its thaw guard (see
// [host.WhileFrozen]). It must run before any unmount, since a filesystem can be thawed only through a mount.
func (lv *lockedVolume) thawAfterKilledCopy(ctx context.Context) error {
	if !lv.hasMark(frozenMark) {
		return nil
	}
	refs, err := lv.mountRefs(lv.key)
	dirs := []string{lv.path(stagingDir, lv.key)}
	for _, ref := range refs {
		dirs = append(dirs, ref.Dir)
	}
	for _, dir := range dirs {
		if mounted, _ := host.IsMountPoint(dir); mounted {
			err = errors.Join(err, lv.thaw(ctx, dir))
		}
	}
	if err != nil {
		return err
	}
	return lv.clearMarks(frozenMark)
}

// thawUnlessInUse thaws the volume through its mount at dir, unless a pod has it mounted elsewhere. If no pod does, a
// backup hook that froze it has gone with its pod, and nothing else would thaw it.
func (lv *lockedVolume) thawUnlessInUse(ctx context.Context, dir string) {
	if mounted, _ := host.IsMountPoint(dir); !mounted || !lv.pool.Kind.Block {
		return // the thaw would reach the node's own filesystem
	}
	refs, err := lv.mountRefs(lv.key)
	if err != nil || slices.ContainsFunc(refs, func(ref mountRef) bool {
		return ref.Block || ref.mounted && !ref.Staged && !ref.Job && ref.id != targetID(dir)
	}) {
		return
	}
	if err := lv.thaw(ctx, dir); err != nil {
		log.Printf("%s may be frozen: %v", lv.key, err)
	}
}

// thaw thaws the filesystem at dir. It can block, because the kernel holds the filesystem's lock while it writes the
// volume out.
func (lv *lockedVolume) thaw(ctx context.Context, dir string) error {
	return lv.withIOAbort(ctx, func() error { return host.Thaw(dir) })
}
