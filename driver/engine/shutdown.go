package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"stowage/backends"
	"stowage/driver/host"
)

// podsGrace is what Kubernetes gives a pod to stop in, by default.
const podsGrace = 30 * time.Second

// ShutDown stops the containers that have the pool's volumes, and unmounts and
// releases those. It removes no data. Left to itself, systemd stops containers
// last of all, when what they have written can no longer reach a server.
func (e *Engine) ShutDown(ctx context.Context) error {
	if !host.IsShuttingDown(ctx) {
		return backends.ErrConflict.Errorf("this node is not shutting down, so its pods keep their volumes; to free those, drain the node")
	}
	found, err := e.scanNode()
	errs, keys := []error{err}, slices.Sorted(maps.Keys(found))
	var dirs, files []string
	var holders []host.Holder
	for _, key := range keys {
		uses, err := e.uses(key)
		errs = append(errs, err)
		for _, u := range uses {
			if u.Block {
				files = append(files, u.Dir) // its filesystem is /dev, which stays
			} else {
				dirs = append(dirs, u.Dir)
			}
		}
		holder, err := e.holderOfVolume(key)
		if errs = append(errs, err); holder != nil {
			holders = append(holders, *holder)
		}
	}
	errs = append(errs, host.Vacate(ctx, dirs, holders, host.FollowLinks(e.pool.Dir()), min(podsGrace, e.pool.Timeout/4)))
	for _, file := range files {
		errs = append(errs, host.Disconnect(file)) // in case its holder has gone
	}
	return errors.Join(append(errs, forEach(ctx, keys, func(key string) error {
		if err := e.locked(ctx, key, releaseOnceIdle); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
		return nil
	}, func(key string) error { return fmt.Errorf("%s is stuck: %w", key, ctx.Err()) })...)...)
}

// releaseOnceIdle waits, since the kernel is still writing a volume out just after its last container has ended.
func releaseOnceIdle(ctx context.Context, h *held) (err error) {
	h.keepsData = true
	late := host.Poll(ctx, func() (bool, error) {
		_, err = h.release(ctx)
		return !errors.Is(err, backends.ErrInUse), nil
	})
	return errors.Join(err, late)
}
