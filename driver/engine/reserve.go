package engine

import (
	"context"
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// Locks, records and labels need a few blocks and inodes on the pool's disk. So that volumes can still be mounted and
// deleted when that disk is full, the pool keeps a reserve of small files. It removes some when it needs their space,
// and creates them again when it can.
const (
	reserveDir      = "reserve"
	reserveFiles    = 128
	reserveFileSize = 16 << 10
	spendAttempts   = 12
)

// retryIfDiskFull runs op, and retries it while it fails because the disk is full, each time after freeing more of the
// reserve. The reserve is not freed all at once, because whatever filled the disk may take the freed space.
func (e *Engine) retryIfDiskFull(ctx context.Context, op func() error) error {
	if e.onController {
		return op()
	}
	defer e.refillReserve()
	err := op()
	for attempt := 0; attempt < spendAttempts && isDiskFull(err) && ctx.Err() == nil; attempt++ {
		e.spendReserve(8 + 2*attempt)
		err = op()
	}
	return err
}

// isDiskFull reports whether err is a raw ENOSPC or EDQUOT. It is false for a deliberate refusal, such as ErrNoSpace
// for a new volume.
func isDiskFull(err error) bool {
	return (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)) && !errors.As(err, new(backends.Failure))
}

// asErrNoSpace turns a full disk into ErrNoSpace. Steps that create or grow a volume use it, so that retryIfDiskFull
// does not spend the reserve on them.
func asErrNoSpace(err error) error {
	if isDiskFull(err) {
		return backends.ErrNoSpace.Errorf("%w; free some space on that filesystem, or raise its quota", err)
	}
	return err
}

func (e *Engine) reservePath(n int) string { return e.path(reserveDir, strconv.Itoa(n)) }

func (e *Engine) spendReserve(files int) {
	for n := 0; n < reserveFiles && files > 0 && host.CheckDir(e.path(reserveDir)) == nil; n++ {
		if unix.Unlink(e.reservePath(n)) == nil {
			files--
		}
	}
}

// reserveCount returns how many files the reserve should have. On a small disk it is limited to 1% of the space and an
// eighth of the inodes.
func (e *Engine) reserveCount() int {
	var stat unix.Statfs_t
	if unix.Statfs(e.pool.Dir(), &stat) != nil {
		return reserveFiles
	}
	count := min(reserveFiles, stat.Blocks*uint64(stat.Frsize)/reserveFileSize/100)
	if stat.Files > 0 { // some filesystems have no fixed number
		count = min(count, stat.Files/8)
	}
	return int(max(count, 1))
}

// refillReserve creates the missing files of the reserve. File 0 is spent first and created last, so if it exists, the
// reserve is complete.
func (e *Engine) refillReserve() {
	if host.MayExist(e.reservePath(0)) || host.CheckDir(e.pool.Dir()) != nil || host.MakeDir(e.path(reserveDir)) != nil {
		return
	}
	for n := e.reserveCount() - 1; n >= 0; n-- {
		f, err := host.OpenNoFollow(e.reservePath(n), os.O_WRONLY|os.O_CREATE|os.O_EXCL)
		if errors.Is(err, os.ErrExist) {
			continue
		} else if err != nil {
			return
		}
		err = unix.Fallocate(int(f.Fd()), 0, 0, reserveFileSize)
		f.Close()
		if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
			_ = os.Remove(f.Name())
			return
		}
	}
}
