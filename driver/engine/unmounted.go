package engine

import (
	"context"
	"slices"
	"time"
)

// AwaitUnmounted returns once no pod has the volume mounted on this node, or else ErrInUse after the pool's timeout. It
// takes no lock. Jobs do not count, nor does the mount that Stage made, which the kubelet keeps while a job has the volume.
func (e *Engine) AwaitUnmounted(ctx context.Context, fullName string) error {
	const pause = 20 * time.Millisecond
	if err := checkFullName(fullName); err != nil {
		return err
	}
	for deadline := time.Now().Add(e.pool.Timeout); ctx.Err() == nil; time.Sleep(pause) {
		uses, err := e.uses(e.keyOf(fullName))
		i := slices.IndexFunc(uses, func(u use) bool { return u.mounted && !u.Job && !u.Staged })
		if i < 0 {
			return err
		}
		if time.Now().After(deadline) {
			return uses[i].inUse()
		}
	}
	return ctx.Err()
}
