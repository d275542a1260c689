package archive

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// clockTick is twice the longest that the kernel gives files the same time.
const clockTick = 20 * time.Millisecond

// stampOf stands for a state of a file. It has the change time, which no program can set.
func stampOf(s *unix.Stat_t) uint64 {
	return combine(s.Dev, s.Ino, uint64(s.Size), uint64(s.Ctim.Sec), uint64(s.Ctim.Nsec), uint64(s.Mtim.Sec), uint64(s.Mtim.Nsec))
}

// untilSettled is how long a further change might still leave the change time as it is.
func untilSettled(s *unix.Stat_t) time.Duration {
	margin := clockTick
	if s.Ctim.Nsec == 0 {
		margin += time.Second // ext4 with small inodes has whole seconds
	}
	return time.Until(time.Unix(s.Ctim.Unix())) + margin
}

// isStamping reports whether dir's filesystem is known to set the change time at the first
// write through each mapping. tmpfs does not, and a network's client may show an old one.
func isStamping(dir string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(dir, &fs) == nil && slices.Contains([]int64{unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC}, fs.Type)
}

// hasWriter reports whether any process has the file open or mapped for writing. That one could change
// it and not its stamp: through a page that it has written to before, or by a write that is under way.
// The kernel tells by refusing a lease.
func hasWriter(fd int) (has, isKnown bool) {
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK); err != nil {
		has = errors.Is(err, unix.EAGAIN)
		return has, has
	}
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK) // closing the file does so too
	return false, true
}
