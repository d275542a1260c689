package engine

import (
	"context"
	"errors"
	"log"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
)

// errLocked means that another call held a volume's lock for all of lockPatience.
var errLocked = errors.New("another call, or a tool that it started, holds its lock")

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
		if err := h.clearMarks(idleMark); err != nil && !errors.Is(err, unix.EROFS) {
			return err
		}
		return op(ctx, h)
	})
}

func withRollbackTime(ctx context.Context) (context.Context, context.CancelFunc) {
	if ctx.Err() == nil {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(context.WithoutCancel(ctx), RollbackTime)
}

// withShareOfTime gives a step one part in so many of the time that is left.
func withShareOfTime(ctx context.Context, parts time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithTimeout(ctx, time.Until(deadline)/parts)
	}
	return context.WithCancel(ctx)
}

// locked runs op under the volume's lock, which op's tools inherit. Everything
// that writes to the pool comes through here, so this is where it is refused if
// the pool's disk is absent, and repeated if that disk is full.
func (e *Engine) locked(ctx context.Context, key string, op func(context.Context, *held) error) error {
	if _, err := e.checkDisk(ctx); err != nil {
		return err
	}
	return e.withReserve(ctx, func() error {
		lock, err := e.lock(ctx, key)
		if err != nil {
			return err
		}
		defer dropLock(ctx, lock)
		h := &held{Engine: e, key: key}
		if err := h.thawAbandoned(ctx); err != nil {
			log.Printf("%s may be frozen: %v", key, err)
		}
		return op(host.Inherit(ctx, lock), h)
	})
}

func (e *Engine) lock(ctx context.Context, key string) (*os.File, error) {
	if e.lockPatience == 0 {
		return takeLock(ctx, e.path(recordsDir, key))
	}
	brief, cancel := context.WithTimeout(ctx, e.lockPatience)
	defer cancel()
	lock, err := takeLock(brief, e.path(recordsDir, key))
	if errors.Is(err, context.DeadlineExceeded) {
		err = errLocked
	}
	return lock, err
}

func takeLock(ctx context.Context, dir string) (*os.File, error) {
	if err := host.MakeDir(filepath.Dir(dir)); err != nil {
		return nil, err
	}
	return host.LockNewDir(ctx, dir)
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
	host.RemoveLockDir(lock)
}
