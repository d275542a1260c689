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

// errLocked means that a volume's lock did not become free within lockTimeout.
var errLocked = errors.New("another call, or a tool that it started, holds its lock")

// withLockAndRelease runs op under the volume's lock, and then releases whatever no mount needs, whether or not op
// succeeded. That release is also how a failed call is rolled back. If the release fails, op's result is still
// returned, and the next call or gc tries again.
func (e *Engine) withLockAndRelease(ctx context.Context, key string, op func(context.Context, *lockedVolume) error) error {
	return e.withLock(ctx, key, func(ctx context.Context, lv *lockedVolume) error {
		defer func() {
			cleanupCtx, cancel := withCleanupTime(ctx)
			defer cancel()
			if _, err := lv.release(cleanupCtx); err != nil {
				log.Printf("left for gc: %s: %v", key, err)
			}
		}()
		// Tell any copy that is running without the lock that the volume has been touched. See markIfIdle.
		if err := lv.clearMarks(idleMark); err != nil && !errors.Is(err, unix.EROFS) {
			return err
		}
		return op(ctx, lv)
	})
}

// withCleanupTime returns a context for cleaning up, which has RollbackTime more if ctx has already ended.
func withCleanupTime(ctx context.Context) (context.Context, context.CancelFunc) {
	if ctx.Err() == nil {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(context.WithoutCancel(ctx), RollbackTime)
}

// withFractionOfTimeLeft returns a context that has the time left in ctx divided by divisor.
func withFractionOfTimeLeft(ctx context.Context, divisor time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithTimeout(ctx, time.Until(deadline)/divisor)
	}
	return context.WithCancel(ctx)
}

// withLock runs op under the volume's lock, which the tools that op starts inherit. Every operation that writes to the
// pool goes through here. So this is where a missing disk is refused, and where op is retried if the disk is full.
func (e *Engine) withLock(ctx context.Context, key string, op func(context.Context, *lockedVolume) error) error {
	if _, err := e.checkDiskIdentity(ctx); err != nil {
		return err
	}
	return e.retryIfDiskFull(ctx, func() error {
		lock, err := e.lock(ctx, key)
		if err != nil {
			return err
		}
		defer unlock(ctx, lock)
		lv := &lockedVolume{Engine: e, key: key}
		if err := lv.thawAfterKilledCopy(ctx); err != nil {
			log.Printf("%s may be frozen: %v", key, err)
		}
		return op(host.Inherit(ctx, lock), lv)
	})
}

func (e *Engine) lock(ctx context.Context, key string) (*os.File, error) {
	if e.lockTimeout == 0 {
		return takeLock(ctx, e.path(recordsDir, key))
	}
	shortCtx, cancel := context.WithTimeout(ctx, e.lockTimeout)
	defer cancel()
	lock, err := takeLock(shortCtx, e.path(recordsDir, key))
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

// unlock releases a volume's lock, and removes the lock's directory if it is empty. If ctx has ended, a tool such as
// e2fsck may still be running with the same descriptor. So the directory is then opened again, and removed only if the
// lock can be taken afresh.
func unlock(ctx context.Context, lock *os.File) {
	if ctx.Err() != nil {
		lock.Close()
		var err error
		if lock, err = os.Open(lock.Name()); err != nil {
			return
		}
	}
	host.RemoveLockDir(lock)
}
