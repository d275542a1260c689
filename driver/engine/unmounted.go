package engine

import (
	"context"
	"slices"
	"time"
)

// AwaitUnmounted waits until no pod has the volume mounted on this node, and returns ErrInUse if one still does after
// the pool's timeout. It takes no lock. It ignores the mounts of jobs, and the mount that Stage made, which the kubelet
// keeps for as long as a job has the volume.
func (e *Engine) AwaitUnmounted(ctx context.Context, fullName string) error {
	const pause = 20 * time.Millisecond
	if err := checkFullName(fullName); err != nil {
		return err
	}
	for deadline := time.Now().Add(e.pool.Timeout); ctx.Err() == nil; time.Sleep(pause) {
		refs, err := e.mountRefs(e.keyOf(fullName))
		i := slices.IndexFunc(refs, func(ref mountRef) bool { return ref.mounted && !ref.Job && !ref.Staged })
		if i < 0 {
			return err
		}
		if time.Now().After(deadline) {
			return refs[i].errInUse()
		}
	}
	return ctx.Err()
}
