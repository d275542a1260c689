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

// podGracePeriod is the time that Kubernetes gives a pod to stop, by default.
const podGracePeriod = 30 * time.Second

// ShutDown stops the containers that use the pool's volumes, and then unmounts and releases the volumes. It removes no
// data. It is needed because systemd stops containers last of all, after the network has gone, when their cached writes
// can no longer reach a server.
func (e *Engine) ShutDown(ctx context.Context) error {
	if !host.IsShuttingDown(ctx) {
		return backends.ErrConflict.Errorf("this node is not shutting down, so its pods keep their volumes; to free those, drain the node")
	}
	found, err := e.scanNode()
	errs, keys := []error{err}, slices.Sorted(maps.Keys(found))
	var dirs, files []string
	var holders []host.Holder
	for _, key := range keys {
		refs, err := e.mountRefs(key)
		errs = append(errs, err)
		for _, ref := range refs {
			if ref.Block {
				files = append(files, ref.Dir) // its filesystem is /dev, which must stay mounted
			} else {
				dirs = append(dirs, ref.Dir)
			}
		}
		holder, err := e.readHolder(key)
		if errs = append(errs, err); holder != nil {
			holders = append(holders, *holder)
		}
	}
	errs = append(errs, host.ForceUnmount(ctx, dirs, holders, host.FollowLinks(e.pool.Dir()), min(podGracePeriod, e.pool.Timeout/4)))
	for _, file := range files {
		errs = append(errs, host.Disconnect(file)) // ForceUnmount misses it if its holder has gone
	}
	return errors.Join(append(errs, forEach(ctx, keys, func(key string) error {
		if err := e.withLock(ctx, key, releaseOnceIdle); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
		return nil
	}, func(key string) error { return fmt.Errorf("%s is stuck: %w", key, ctx.Err()) })...)...)
}

// releaseOnceIdle retries release while it returns ErrInUse, because the kernel is still writing a volume out just
// after its last container has ended.
func releaseOnceIdle(ctx context.Context, lv *lockedVolume) (err error) {
	lv.keepEphemeral = true
	timeoutErr := host.Poll(ctx, func() (bool, error) {
		_, err = lv.release(ctx)
		return !errors.Is(err, backends.ErrInUse), nil
	})
	return errors.Join(err, timeoutErr)
}
