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
// volumes whose pods are gone, and of deletions that were cut short.
func (e *Engine) GC(ctx context.Context) (cleaned []string, err error) {
	found, err := e.scanNode()
	errs := []error{err}
	if sweeper, ok := e.backend.(backends.Sweeper); ok {
		keys, err := sweeper.Debris(ctx)
		errs = append(errs, err)
		for _, key := range keys {
			found[key] = traces{targets: found[key].targets, debris: true}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(found)) {
		err := e.locked(ctx, key, func(ctx context.Context, h *held) error {
			before := h.countState(found[key].targets)
			err := h.collect(ctx, found[key])
			if h.countState(found[key].targets) < before || found[key].debris && err == nil {
				cleaned = append(cleaned, key)
			}
			return err
		})
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", key, err))
		}
	}
	return cleaned, errors.Join(errs...)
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
	errs := []error{err}
	for _, u := range remaining {
		errs = append(errs, u.doubt)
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
