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

// traces is what a scan of the pool found for one key.
type traces struct {
	targets []string
	debris  bool
}

// GC releases what killed calls and vanished mounts have left, and returns the
// keys that had some. The only data that it removes is that of ephemeral
// volumes whose pods are gone, and of deletions, copies and imports that were cut short.
func (e *Engine) GC(ctx context.Context) (cleaned []string, err error) {
	if _, err := e.checkDisk(ctx); err != nil {
		return nil, err
	}
	defer e.refillReserve()
	// What needs no server is under way first, in case the server takes all of the time.
	found, err := e.scanNode()
	outcomes := make(chan []collected, 1)
	go func() { outcomes <- e.collectAll(ctx, found) }()
	cleaned, jobsErr := e.clearDeadJobs(ctx)
	debris, debrisErr := e.findDebris(ctx)
	errs := []error{err, jobsErr, debrisErr}
	for _, outcome := range append(e.collectAll(ctx, debris), <-outcomes...) {
		if outcome.isCleaned {
			cleaned = append(cleaned, outcome.key)
		}
		if outcome.err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", outcome.key, outcome.err))
		}
	}
	// This comes last, because releasing a volume can add to the backend's caches.
	if dropper, ok := e.backend.(backends.CacheDropper); ok {
		errs = append(errs, host.Within(ctx, func() error { return dropper.DropCaches(ctx) }))
	}
	slices.Sort(cleaned)
	return slices.Compact(cleaned), errors.Join(errs...)
}

func (e *Engine) findDebris(ctx context.Context) (map[string]traces, error) {
	sweeper, ok := e.backend.(backends.Cleaner)
	if !ok {
		return nil, nil
	}
	var keys []string
	var listErr error
	err := host.Within(ctx, func() error {
		keys, listErr = sweeper.Debris(ctx)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("looking for debris in the storage: %w", err)
	}
	found := map[string]traces{}
	for _, key := range keys {
		found[key] = traces{debris: true}
	}
	return found, listErr
}

// collected is what became of one key.
type collected struct {
	key       string
	isCleaned bool
	err       error
}

func (e *Engine) collectAll(ctx context.Context, found map[string]traces) []collected {
	return forEach(ctx, slices.Sorted(maps.Keys(found)), func(key string) collected {
		c := collected{key: key}
		if e.hasLongCall(key) {
			return c
		}
		c.err = e.locked(ctx, key, func(ctx context.Context, h *held) error {
			before := h.countState(found[key].targets)
			err := h.collect(ctx, found[key])
			c.isCleaned = c.isCleaned || h.countState(found[key].targets) < before || found[key].debris && err == nil
			return err
		})
		return c
	}, func(key string) collected { return collected{key: key, err: fmt.Errorf("it is stuck: %w", ctx.Err())} })
}

func (e *Engine) scanNode() (map[string]traces, error) {
	found := map[string]traces{}
	var errs []error
	for _, dir := range []string{recordsDir, stagingDir, inlineDir} {
		entries, err := host.ReadDir(e.path(dir))
		errs = append(errs, err)
		for _, entry := range entries {
			if backends.IsKey(entry.Name()) {
				found[entry.Name()] = traces{}
			}
		}
	}
	targets, err := host.ReadDir(e.path(targetsDir))
	for _, target := range targets {
		key, err := e.holderOf(target.Name())
		errs = append(errs, err)
		if key != "" {
			found[key] = traces{targets: append(found[key].targets, target.Name())}
		}
	}
	return found, errors.Join(append(errs, err)...)
}

func (h *held) collect(ctx context.Context, found traces) error {
	remaining, err := h.release(ctx)
	errs := []error{err, h.leftover}
	if isWatched, _ := isHeld(h.markPath(idleMark)); !isWatched {
		errs = append(errs, h.clearMarks(idleMark))
	}
	for _, u := range remaining {
		errs = append(errs, u.doubt)
	}
	if reserver, ok := h.backend.(backends.Reserver); ok && slices.ContainsFunc(remaining, func(u use) bool { return !u.Job }) {
		errs = append(errs, reserver.Reserve(ctx, h.key))
	}
	for _, id := range found.targets {
		h.dropDanglingTarget(id)
	}
	if found.debris {
		errs = append(errs, h.sweep(ctx))
	}
	return errors.Join(errs...)
}

func (h *held) countState(targets []string) (count int) {
	paths := []string{h.path(inlineDir, h.key)}
	if mounted, _ := host.IsMountPoint(h.path(stagingDir, h.key)); mounted {
		count++ // without looking inside, where a dead server would hang us
	} else {
		paths = append(paths, h.path(stagingDir, h.key))
	}
	for _, id := range targets {
		paths = append(paths, h.path(targetsDir, id))
	}
	for _, path := range paths {
		if exists(path) {
			count++
		}
	}
	return count
}
