package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// LockDir takes an exclusive flock on a directory. The lock lasts until the
// file is closed, here and in every tool that inherited it. Locking a
// directory needs no write, so it works on a full or read-only filesystem.
func LockDir(ctx context.Context, path string) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := Poll(ctx, func() (bool, error) { return TryLock(f) }); err != nil {
		f.Close()
		return nil, fmt.Errorf("waiting for another call, or a tool that it started, to unlock %s: %w", path, err)
	}
	return f, nil
}

// TryLock takes an exclusive flock on f if nobody else has one.
func TryLock(f *os.File) (bool, error) {
	err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return false, nil
	}
	if err != nil {
		return false, &fs.PathError{Op: "flock", Path: f.Name(), Err: err}
	}
	return true, nil
}

// Poll calls try, ever less often, until it is done or fails, or ctx ends.
func Poll(ctx context.Context, try func() (done bool, err error)) error {
	const shortest, longest = 500 * time.Microsecond, 20 * time.Millisecond
	for pause := shortest; ; pause = min(2*pause, longest) {
		if done, err := try(); done || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}

// LockNewDir is LockDir for a directory that exists only as a lock. It makes it if need be.
func LockNewDir(ctx context.Context, dir string) (*os.File, error) {
	for ctx.Err() == nil {
		var lock *os.File
		err := MakeDir(dir)
		if err == nil {
			lock, err = LockDir(ctx, dir)
		}
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrExist):
			// The last holder removed the directory under us.
		case err != nil:
			return nil, err
		case IsCurrent(lock):
			return lock, nil
		default:
			lock.Close()
		}
	}
	return nil, fmt.Errorf("locking %s: %w", dir, ctx.Err())
}

// RemoveLockDir closes such a directory. It removes it if it is empty, and no other process has its lock.
func RemoveLockDir(lock *os.File) {
	defer lock.Close()
	if mine, _ := TryLock(lock); mine && IsCurrent(lock) {
		_ = os.Remove(lock.Name()) // fails while it holds files
	}
}

// IsCurrent reports whether f's name still leads to f.
func IsCurrent(f *os.File) bool {
	opened, err := f.Stat()
	if err != nil {
		return false
	}
	named, err := os.Lstat(f.Name())
	return err == nil && os.SameFile(opened, named)
}
