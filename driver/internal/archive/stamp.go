package archive

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// clockTick is twice the coarsest granularity of the kernel's file timestamps.
const clockTick = 20 * time.Millisecond

// stampOf returns a hash of a file's identity, size and times. It includes the change time, which no program can set.
func stampOf(s *unix.Stat_t) uint64 {
	return combine(s.Dev, s.Ino, uint64(s.Size), uint64(s.Ctim.Sec), uint64(s.Ctim.Nsec), uint64(s.Mtim.Sec), uint64(s.Mtim.Nsec))
}

// untilSettled returns how long it is until another change to the file would be sure to get a different change time.
func untilSettled(s *unix.Stat_t) time.Duration {
	margin := clockTick
	if s.Ctim.Nsec == 0 {
		margin += time.Second // ext4 with small inodes has whole seconds
	}
	return time.Until(time.Unix(s.Ctim.Unix())) + margin
}

// hasReliableStamps reports whether dir's filesystem is known to update the change time on the first write through each
// mapping. tmpfs does not, and a network filesystem's client may show a cached time.
func hasReliableStamps(dir string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(dir, &fs) == nil && slices.Contains([]int64{unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC}, fs.Type)
}

// hasWriter reports whether any process has the file open or mapped for writing. Such a process could change the file
// without changing its stamp, through a page that is already dirty or a write that is in progress. The test is a read
// lease, which the kernel refuses if there is a writer.
func hasWriter(fd int) (has, isKnown bool) {
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK); err != nil {
		has = errors.Is(err, unix.EAGAIN)
		return has, has
	}
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK) // closing the file also releases the lease
	return false, true
}
