package engine

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"time"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/pool"
)

const (
	recordsDir = "records"
	targetsDir = "targets"
	stagingDir = "staging"
	inlineDir  = "inline"

	// RollbackTime is how long an operation may keep running after its context has ended, in order to clean up.
	RollbackTime = 3 * time.Second
)

// Engine operates on one pool. Every operation is idempotent, even if an earlier attempt was killed, and any number of
// them may run at once in separate processes.
type Engine struct {
	pool    pool.Pool
	backend backends.Backend

	// onController is set for a call that the controller manager may make, from a machine that does not have the pool's
	// directory.
	onController bool

	// lockTimeout limits the wait for a volume's lock. Zero means waiting until the context ends.
	lockTimeout time.Duration
}

// New returns the pool's engine, or an error if this process cannot mount.
func New(p pool.Pool, secrets backends.Secrets) (*Engine, error) {
	if err := host.Check(); err != nil {
		return nil, err
	}
	backend, err := p.Backend(secrets)
	return &Engine{pool: p, backend: backend}, err
}

func (e *Engine) path(elements ...string) string {
	return filepath.Join(e.pool.Dir(), filepath.Join(elements...))
}

func (e *Engine) keyOf(name string) string { return backends.Key(e.pool.Name, name) }

// lookup returns the volume with this full name. It returns ErrInUse for one that a job is still filling.
func (e *Engine) lookup(ctx context.Context, name string) (backends.Volume, error) {
	v, err := e.find(ctx, name)
	if err == nil && v.Labels.Unfinished != "" {
		return backends.Volume{}, backends.ErrInUse.Errorf("volume %[1]q is unfinished; wait for its import or, if that was killed, run `stowage gc` on its node, or `stowage rm %[1]s`", name)
	}
	return v, err
}

// find is lookup, but also returns unfinished volumes. It reports ErrNotFound only after checking the pool's identity,
// because on the wrong storage every volume would seem to be missing.
func (e *Engine) find(ctx context.Context, name string) (backends.Volume, error) {
	if existing, ok := strings.CutPrefix(name, preProvisionedPrefix); ok {
		provider, ok := e.backend.(backends.PreProvisioned)
		if !ok {
			return backends.Volume{}, backends.ErrInvalid.Errorf("the backend %s serves only volumes that it made; remove the option existing", e.pool.Kind.Name)
		}
		v, err := provider.Borrow(ctx, e.keyOf(name), existing)
		v.Labels = backends.Labels{Name: name, Mounted: true}
		if host.MayExist(e.path(recordsDir, e.keyOf(name), string(holderMark))) {
			v.Labels.FSType = backends.RawBlock
		}
		return v, err
	}
	v, err := e.backend.Lookup(ctx, e.keyOf(name))
	if _, hasID := e.backend.(backends.Identifier); hasID && err == nil {
		e.recordStorageID(ctx)
	}
	if !errors.Is(err, backends.ErrNotFound) {
		return v, err
	}
	if err := e.checkStorageIdentity(ctx); err != nil {
		return v, err
	}
	where := ""
	if e.pool.Kind.Reach == backends.OwnNode {
		where = " on this node"
	}
	if snapshot, ok := strings.CutPrefix(name, snapshotPrefix); ok {
		return v, backends.ErrNotFound.Errorf("pool %q has no snapshot %q%s; `stowage snapshot ls` shows what it has", e.pool.Name, snapshot, where)
	}
	return v, backends.ErrNotFound.Errorf("pool %q has no volume %q%s; `stowage ls` shows what it has, and provision makes one", e.pool.Name, name, where)
}

// lockedVolume is a volume whose lock this process holds. The volume need not exist yet. Having one of these is the
// proof that a method may change the volume, its records and its marks.
type lockedVolume struct {
	*Engine
	key string

	// unmountedTarget is the target ID of the directory that this call has just unmounted on request, if any.
	unmountedTarget string

	// keepEphemeral stops release from deleting an ephemeral volume. doctor and shutdown never remove data.
	keepEphemeral bool

	// cleanupErr is why the last release could not remove all the files that it should have. gc reports it.
	cleanupErr error
}
