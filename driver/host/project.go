package host

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The numbers and layouts here are those of the kernel's quota.h, dqblk_xfs.h and fs.h.
const (
	getQuota, setQuota, getQuotaState = 0x800007, 0x800008, 'X'<<8 + 8
	projectQuotas                     = 2
	quotaBlockSize                    = 1024

	getAttributes, setAttributes = 0x801c581f, 0x401c5820 // FS_IOC_FSGETXATTR, FS_IOC_FSSETXATTR
)

// diskQuota is struct if_dqblk.
type diskQuota struct {
	hardBlocks, _, usedBytes uint64
	_                        [5]uint64 // inodes, and grace times
	valid                    uint32
}

// fileAttributes is struct fsxattr.
type fileAttributes struct {
	flags, _, _, project, _ uint32
	_                       [8]byte
}

// quotactl runs a project quota command on the filesystem that holds path, or its nearest accessible parent.
func quotactl[Argument any](path string, command, project uint32, argument *Argument) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EACCES)) && path != "/" {
		return quotactl(filepath.Dir(path), command, project, argument)
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if _, _, errno := unix.Syscall6(unix.SYS_QUOTACTL_FD, uintptr(fd), uintptr(command<<8|projectQuotas), uintptr(project), uintptr(unsafe.Pointer(argument)), 0, 0); errno != 0 {
		return fmt.Errorf("the quota of project %d at %s: %w", project, path, errno)
	}
	return nil
}

// EnforcesProjectQuotas reports whether the filesystem that holds path enforces project quotas. It needs no privilege.
func EnforcesProjectQuotas(path string) bool {
	const enforced = 1 << 5 // FS_QUOTA_PDQ_ENFD
	state := struct {       // fs_quota_statv
		version, _ uint8
		flags      uint16
		_          [156]byte
	}{version: 1}
	return quotactl(path, getQuotaState, 0, &state) == nil && state.flags&enforced != 0
}

// Quota is a project's limit and usage in bytes. A Limit of zero means no limit.
type Quota struct {
	Limit, Used int64

	// IsVacant is set if the project has no files and no limits, so that its ID is free.
	IsVacant bool
}

// ProjectQuota reads a project's quota on the filesystem that holds path.
func ProjectQuota(path string, project uint32) (Quota, error) {
	var q diskQuota
	if err := quotactl(path, getQuota, project, &q); err != nil && !errors.Is(err, unix.ENOENT) {
		return Quota{}, err
	}
	q.valid = 0
	return Quota{Limit: int64(q.hardBlocks) * quotaBlockSize, Used: int64(q.usedBytes), IsVacant: q == diskQuota{}}, nil
}

// LimitProject sets a project's hard limit in bytes, rounded up to a whole quota block.
func LimitProject(path string, project uint32, limit int64) error {
	const blockLimits = 1 // QIF_BLIMITS
	return quotactl(path, setQuota, project, &diskQuota{hardBlocks: uint64(limit+quotaBlockSize-1) / quotaBlockSize, valid: blockLimits})
}

// ProjectOf returns the project ID of a directory, which its new files inherit.
func ProjectOf(dir string) (project uint32, err error) {
	err = withAttributes(dir, func(_ *os.File, a *fileAttributes) error {
		project = a.project
		return nil
	})
	return project, err
}

// SetProject puts an empty directory, and all that it will hold, into a project.
func SetProject(dir string, project uint32) error {
	const inherit = 0x200 // FS_XFLAG_PROJINHERIT
	return withAttributes(dir, func(f *os.File, a *fileAttributes) error {
		a.project, a.flags = project, a.flags|inherit
		return ioctl(f, setAttributes, a)
	})
}

func withAttributes(dir string, use func(*os.File, *fileAttributes) error) error {
	f, err := OpenNoFollow(dir, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	var a fileAttributes
	if err = ioctl(f, getAttributes, &a); err == nil {
		err = use(f, &a)
	}
	if err != nil {
		return fmt.Errorf("the project of %s: %w", dir, err)
	}
	return nil
}
