// Package engine is the lifecycle of a pool's volumes on one node: who may
// mount them, locks, records, staging, growth and clean-up. It knows nothing
// of FlexVolume's calls and replies.
//
// It keeps this in the pool's directory:
//
//	records/KEY/          the volume's lock
//	records/KEY/ID        a record: the volume may be mounted at one directory
//	records/KEY/.frozen   a copy may have frozen the volume
//	records/KEY/.untidy   a killed call may have left debris
//	targets/ID            a link to a record, for calls that know only the directory
//	staging/KEY/          the volume may be open; a call mounts it here to prepare it
//	inline/KEY            a size that an inline volume is about to have
//
// All of it is written before the thing that it stands for, and removed after.
// So it says what may exist; the kernel and the storage say what does.
package engine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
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

func (e *Engine) lookup(ctx context.Context, name string) (backends.Volume, error) {
	if existing, ok := strings.CutPrefix(name, borrowedPrefix); ok {
		borrower, ok := e.backend.(backends.Borrower)
		if !ok {
			return backends.Volume{}, backends.ErrInvalid.Errorf("the backend %s serves only volumes that it made; remove the option existing", e.pool.Kind.Name)
		}
		v, err := borrower.Borrow(ctx, e.keyOf(name), existing)
		v.Labels = backends.Labels{Name: name, Mounted: true}
		return v, err
	}
	v, err := e.backend.Lookup(ctx, e.keyOf(name))
	if !errors.Is(err, backends.ErrNotFound) {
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
}

// relabel stores a volume's labels, unless it is borrowed.
func (h *held) relabel(ctx context.Context, v backends.Volume) error {
	if v.Existing != "" {
		return nil
	}
	return h.backend.Relabel(ctx, h.key, v.Labels)
}

// change runs op under the volume's lock, and then releases whatever is no
// longer needed. That is the rollback too. If the release fails, op's result
// stands, and what is left waits for the next call or for gc.
func (e *Engine) change(ctx context.Context, key string, op func(context.Context, *held) error) error {
	return e.locked(ctx, key, func(ctx context.Context, h *held) error {
		defer func() {
			rollback, cancel := withRollbackTime(ctx)
			defer cancel()
			if _, err := h.release(rollback); err != nil {
				log.Printf("left for gc: %s: %v", key, err)
			}
		}()
		return op(ctx, h)
	})
}

func withRollbackTime(ctx context.Context) (context.Context, context.CancelFunc) {
	if ctx.Err() == nil {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(context.WithoutCancel(ctx), RollbackTime)
}

// locked runs op under the volume's lock, which op's tools inherit.
func (e *Engine) locked(ctx context.Context, key string, op func(context.Context, *held) error) error {
	dir := e.path(recordsDir, key)
	lock, err := takeLock(ctx, dir)
	if err != nil {
		return err
	}
	defer dropLock(ctx, lock)
	h := &held{Engine: e, key: key}
	if err := h.thawAbandoned(); err != nil {
		log.Printf("%s may be frozen: %v", key, err)
	}
	return op(host.Inherit(ctx, lock), h)
}

func takeLock(ctx context.Context, dir string) (*os.File, error) {
	if err := host.MakeDir(filepath.Dir(dir)); err != nil {
		return nil, err
	}
	for ctx.Err() == nil {
		var lock *os.File
		err := host.MakeDir(dir)
		if err == nil {
			lock, err = host.LockDir(ctx, dir)
		}
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrExist):
			// The last holder removed the directory under us.
		case err != nil:
			return nil, err
		case isCurrent(lock):
			return lock, nil
		default:
			lock.Close()
		}
	}
	return nil, fmt.Errorf("locking %s: %w", dir, ctx.Err())
}

// dropLock removes the directory if it is empty. Once ctx has ended, a tool that
// was left to finish may share the lock, so then it must first be won afresh.
func dropLock(ctx context.Context, lock *os.File) {
	if ctx.Err() != nil {
		lock.Close()
		var err error
		if lock, err = os.Open(lock.Name()); err != nil {
			return
		}
	}
	defer lock.Close()
	if mine, _ := host.TryLock(lock); mine && isCurrent(lock) {
		_ = os.Remove(lock.Name()) // fails while it holds records
	}
}

// isCurrent reports whether f's name still leads to f.
func isCurrent(f *os.File) bool {
	opened, err := f.Stat()
	if err != nil {
		return false
	}
	named, err := os.Lstat(f.Name())
	return err == nil && os.SameFile(opened, named)
}
