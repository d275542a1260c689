package engine

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// inodes returns the inode counts of a volume that has its own filesystem, or nil if they are not known. It prefers to
// ask one of the mounts in refs, because the superblock on disk lags behind.
func (e *Engine) inodes(ctx context.Context, v backends.Volume, refs []mountRef) *backends.Inodes {
	if !e.pool.Kind.Block || v.Labels.IsBlock() {
		return nil
	}
	for _, ref := range refs {
		if inodes := inodesAt(ref.Dir); inodes != nil {
			return inodes
		}
	}
	if reporter, ok := e.backend.(backends.InodeReporter); ok {
		if inodes, err := reporter.Inodes(ctx, v); err == nil && inodes.Total > 0 {
			return &inodes
		}
	}
	return nil
}

// inodesAt returns the inode counts of the filesystem that is mounted at dir, or nil if none is or it does not answer.
func inodesAt(dir string) *backends.Inodes {
	var stat unix.Statfs_t
	if visible, _ := host.IsMountPoint(dir); !visible || unix.Statfs(dir, &stat) != nil {
		return nil
	}
	return &backends.Inodes{Total: int64(stat.Files), Used: int64(stat.Files - stat.Ffree)}
}

func (e *Engine) diagnoseInodes(ctx context.Context, v backends.Volume) []backends.Finding {
	refs, _ := e.mountRefs(v.Key) // diagnoseRecords reports an error
	inodes := e.inodes(ctx, v, refs)
	if inodes == nil || inodes.Total-inodes.Used > inodes.Total/lowSpaceDivisor {
		return nil
	}
	return []backends.Finding{{
		Check: "inodes", Subject: v.Labels.Name, Severity: backends.Warning,
		Problem: fmt.Sprintf("it has used %d of its %d inodes, and with none left a new file fails with \"No space left on device\"", inodes.Used, inodes.Total),
		Remedy:  "grow it, which adds inodes, or remove files; for many small files, give a class a lower bytesPerInode",
	}}
}
