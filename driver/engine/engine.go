// Package engine is the lifecycle of a pool's volumes on one node: who may
// mount them, locks, records, staging, growth and clean-up. It knows nothing
// of FlexVolume's calls and replies.
//
// It keeps this in the pool's directory:
//
//	records/KEY/        the volume's lock
//	records/KEY/ID      a record: the volume may be mounted at one directory
//	records/KEY/.NAME   a mark: see marks.go
//	targets/ID          a link to a record, for calls that know only the directory
//	staging/KEY/        the volume may be open; a call mounts it here to prepare it
//	inline/KEY          a size that an inline volume is about to have
//	jobs/KEY.ID/        a long call on the volume's files: see job.go
//	reserve/            space that is given up when the disk is full
//
// All of it is written before the thing that it stands for, and removed after.
// So it says what may exist; the kernel and the storage say what does.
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

	// RollbackTime is how long an operation may run on after its context ends.
	RollbackTime = 3 * time.Second
)

// Engine operates on one pool. Every operation converges when it is repeated,
// even after a kill, and any number may run at once in separate processes.
type Engine struct {
	pool    pool.Pool
	backend backends.Backend

	// offNode is set for a call that may come from a machine without the pool's directory.
	offNode bool

	// lockPatience, unless zero, is how long to wait for a volume's lock.
	lockPatience time.Duration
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

// lookup refuses a volume that a job has yet to finish.
func (e *Engine) lookup(ctx context.Context, name string) (backends.Volume, error) {
	v, err := e.find(ctx, name)
	if err == nil && v.Labels.Unfinished != "" {
		return backends.Volume{}, backends.ErrInUse.Errorf("volume %[1]q is unfinished; wait for its import or, if that was killed, run `stowage gc` on its node, or `stowage rm %[1]s`", name)
	}
	return v, err
}

func (e *Engine) find(ctx context.Context, name string) (backends.Volume, error) {
	if existing, ok := strings.CutPrefix(name, borrowedPrefix); ok {
		borrower, ok := e.backend.(backends.PreProvisioned)
		if !ok {
			return backends.Volume{}, backends.ErrInvalid.Errorf("the backend %s serves only volumes that it made; remove the option existing", e.pool.Kind.Name)
		}
		v, err := borrower.Borrow(ctx, e.keyOf(name), existing)
		v.Labels = backends.Labels{Name: name, Mounted: true}
		if exists(e.path(recordsDir, e.keyOf(name), string(holderMark))) {
			v.Labels.FSType = backends.RawBlock
		}
		return v, err
	}
	v, err := e.backend.Lookup(ctx, e.keyOf(name))
	if _, hasID := e.backend.(backends.Identifier); hasID && err == nil {
		e.rememberStorage(ctx)
	}
	if !errors.Is(err, backends.ErrNotFound) {
		return v, err
	}
	if err := e.checkStorage(ctx); err != nil {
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

// held is a volume whose lock this process has. The volume need not exist.
type held struct {
	*Engine
	key string

	// unmounted is the ID of the directory that this call was asked to unmount.
	unmounted string

	// keepsData stops a release from removing even an ephemeral volume.
	keepsData bool

	// leftover is why the last release could not remove all that it should have.
	leftover error
}
