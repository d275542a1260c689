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

// Locks, records and labels take a few blocks and inodes of the pool's disk. So
// that a volume can be mounted and deleted though that disk is full, the pool keeps
// some small files, which it removes when it needs their space and makes again when it can.
const (
	reserveDir    = "reserve"
	reserveFiles  = 128
	reserveFile   = 16 << 10
	spendAttempts = 12
)

// withReserve repeats op, with more of the reserve given up each time, while it fails for a full disk.
// Whatever filled the disk may take what is freed, so it is not all freed at once.
func (e *Engine) withReserve(ctx context.Context, op func() error) error {
	if e.offNode {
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

// isDiskFull is false for a refusal, such as that of a new volume for which there is no room.
func isDiskFull(err error) bool {
	return (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)) && !errors.As(err, new(backends.Failure))
}

// refuseIfFull keeps a step that makes or grows a volume from being given the reserve.
func refuseIfFull(err error) error {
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

// reserveCount is how many files the reserve has: fewer on a small disk, of which it takes little.
func (e *Engine) reserveCount() int {
	var stat unix.Statfs_t
	if unix.Statfs(e.pool.Dir(), &stat) != nil {
		return reserveFiles
	}
	count := min(reserveFiles, stat.Blocks*uint64(stat.Frsize)/reserveFile/100)
	if stat.Files > 0 { // some filesystems have no fixed number
		count = min(count, stat.Files/8)
	}
	return int(max(count, 1))
}

// refillReserve makes last the file that is spent first, so that one look shows a whole reserve.
func (e *Engine) refillReserve() {
	if exists(e.reservePath(0)) || host.CheckDir(e.pool.Dir()) != nil || host.MakeDir(e.path(reserveDir)) != nil {
		return
	}
	for n := e.reserveCount() - 1; n >= 0; n-- {
		f, err := host.OpenNoFollow(e.reservePath(n), os.O_WRONLY|os.O_CREATE|os.O_EXCL)
		if errors.Is(err, os.ErrExist) {
			continue
		} else if err != nil {
			return
		}
		err = unix.Fallocate(int(f.Fd()), 0, 0, reserveFile)
		f.Close()
		if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
			_ = os.Remove(f.Name())
			return
		}
	}
}
