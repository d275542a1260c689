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

// Poll calls try with exponential backoff until it reports done or fails, or until ctx ends.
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

// LockNewDir is LockDir for a directory that exists only while it is needed. It creates the directory if necessary, and
// retries if another process removes it meanwhile.
func LockNewDir(ctx context.Context, dir string) (*os.File, error) {
	for ctx.Err() == nil {
		var lock *os.File
		err := MakeDir(dir)
		if err == nil {
			lock, err = LockDir(ctx, dir)
		}
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrExist):
			// The previous holder has just removed the directory.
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

// RemoveLockDir releases a lock from LockNewDir. It also removes the directory if that is empty and no other process
// holds the lock.
func RemoveLockDir(lock *os.File) {
	defer lock.Close()
	if locked, _ := TryLock(lock); locked && IsCurrent(lock) {
		_ = os.Remove(lock.Name()) // fails while it holds files
	}
}

// IsCurrent reports whether f's path still names the open file, which it does not once the file is removed or replaced.
func IsCurrent(f *os.File) bool {
	opened, err := f.Stat()
	if err != nil {
		return false
	}
	named, err := os.Lstat(f.Name())
	return err == nil && os.SameFile(opened, named)
}
