package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"stowage/backends"
	"stowage/driver/host"
)

// scanResult is what a scan of the pool found for one key: the target links that lead to it, and whether the backend
// has leftovers of it.
type scanResult struct {
	targets      []string
	hasLeftovers bool
}

// GC releases what killed calls and vanished mounts have left behind, and returns the keys that it cleaned up. The only
// data that it removes is that of ephemeral volumes whose pods are gone, and of interrupted deletions, copies and
// imports.
func (e *Engine) GC(ctx context.Context) (cleaned []string, err error) {
	if _, err := e.checkDiskIdentity(ctx); err != nil {
		return nil, err
	}
	defer e.refillReserve()
	// Start the node's own clean-up first, because an unresponsive server may use up all of the time.
	found, err := e.scanNode()
	outcomes := make(chan []gcResult, 1)
	go func() { outcomes <- e.collectAll(ctx, found) }()
	cleaned, jobsErr := e.cleanUpDeadJobs(ctx)
	leftovers, leftoversErr := e.findLeftovers(ctx)
	errs := []error{err, jobsErr, leftoversErr}
	for _, outcome := range append(e.collectAll(ctx, leftovers), <-outcomes...) {
		if outcome.isCleaned {
			cleaned = append(cleaned, outcome.key)
		}
		if outcome.err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", outcome.key, outcome.err))
		}
	}
	// This comes last, because releasing a volume can add to the backend's caches.
	errs = append(errs, e.dropCaches(ctx))
	slices.Sort(cleaned)
	return slices.Compact(cleaned), errors.Join(errs...)
}

// dropCaches waits a little beyond ctx, because the process exits soon after GC returns, and would cut a removal short.
func (e *Engine) dropCaches(ctx context.Context) error {
	dropper, ok := e.backend.(backends.CacheDropper)
	if !ok {
		return nil
	}
	waitCtx, cancel := host.WithGracePeriod(ctx, gracePeriod)
	defer cancel()
	return host.Within(waitCtx, func() error { return dropper.DropCaches(ctx) })
}

// findLeftovers asks the backend for the keys of which a killed call has left something in the storage.
func (e *Engine) findLeftovers(ctx context.Context) (map[string]scanResult, error) {
	cleaner, ok := e.backend.(backends.Cleaner)
	if !ok {
		return nil, nil
	}
	var keys []string
	var listErr error
	err := host.Within(ctx, func() error {
		keys, listErr = cleaner.Debris(ctx)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("looking for leftovers in the storage: %w", err)
	}
	found := map[string]scanResult{}
	for _, key := range keys {
		found[key] = scanResult{hasLeftovers: true}
	}
	return found, listErr
}

// gcResult is the outcome of collecting one key.
type gcResult struct {
	key       string
	isCleaned bool
	err       error
}

func (e *Engine) collectAll(ctx context.Context, found map[string]scanResult) []gcResult {
	return forEach(ctx, slices.Sorted(maps.Keys(found)), func(key string) gcResult {
		c := gcResult{key: key}
		if e.hasLongCall(key) {
			return c
		}
		c.err = e.withLock(ctx, key, func(ctx context.Context, lv *lockedVolume) error {
			before := lv.countState(found[key].targets)
			err := lv.collectGarbage(ctx, found[key])
			c.isCleaned = c.isCleaned || lv.countState(found[key].targets) < before || found[key].hasLeftovers && err == nil
			return err
		})
		return c
	}, func(key string) gcResult { return gcResult{key: key, err: fmt.Errorf("it is stuck: %w", ctx.Err())} })
}

// scanNode returns every key that has state in the pool's directory on this node.
func (e *Engine) scanNode() (map[string]scanResult, error) {
	found := map[string]scanResult{}
	var errs []error
	for _, dir := range []string{recordsDir, stagingDir, inlineDir} {
		entries, err := host.ReadDir(e.path(dir))
		errs = append(errs, err)
		for _, entry := range entries {
			if backends.IsKey(entry.Name()) {
				found[entry.Name()] = scanResult{}
			}
		}
	}
	targets, err := host.ReadDir(e.path(targetsDir))
	for _, target := range targets {
		key, err := e.keyAtTarget(target.Name())
		errs = append(errs, err)
		if key != "" {
			found[key] = scanResult{targets: append(found[key].targets, target.Name())}
		}
	}
	return found, errors.Join(append(errs, err)...)
}

// collectGarbage releases one volume, and removes its stale marks, its dangling links and its leftovers. If the volume
// is still mounted, it also has the backend restore its reserved space.
func (lv *lockedVolume) collectGarbage(ctx context.Context, found scanResult) error {
	remaining, err := lv.release(ctx)
	errs := []error{err, lv.cleanupErr}
	if isCopying, _ := isLocked(lv.markPath(idleMark)); !isCopying {
		errs = append(errs, lv.clearMarks(idleMark))
	}
	for _, ref := range remaining {
		errs = append(errs, ref.statusErr)
	}
	if reserver, ok := lv.backend.(backends.Reserver); ok && slices.ContainsFunc(remaining, func(ref mountRef) bool { return !ref.Job }) {
		errs = append(errs, reserver.Reserve(ctx, lv.key))
	}
	for _, id := range found.targets {
		lv.removeDanglingTarget(id)
	}
	if found.hasLeftovers {
		errs = append(errs, lv.cleanLeftovers(ctx))
	}
	return errors.Join(errs...)
}

// countState counts the volume's entries under inline/, staging/ and targets/. A drop in the count shows that a
// clean-up removed something.
func (lv *lockedVolume) countState(targets []string) (count int) {
	paths := []string{lv.path(inlineDir, lv.key)}
	if mounted, _ := host.IsMountPoint(lv.path(stagingDir, lv.key)); mounted {
		count++ // without a stat, which would hang if the server is dead
	} else {
		paths = append(paths, lv.path(stagingDir, lv.key))
	}
	for _, id := range targets {
		paths = append(paths, lv.path(targetsDir, id))
	}
	for _, path := range paths {
		if host.MayExist(path) {
			count++
		}
	}
	return count
}
