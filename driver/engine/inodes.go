package engine

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// inodes counts those of a volume that has its own filesystem. It returns nil
// where they are not known, and prefers a mount's count, since the superblock lags.
func (e *Engine) inodes(ctx context.Context, v backends.Volume) *backends.Inodes {
	if !e.pool.Kind.Block || v.Labels.IsBlock() {
		return nil
	}
	uses, _ := e.uses(v.Key) // with none, the storage is asked
	for _, u := range uses {
		if inodes := inodesAt(u.Dir); inodes != nil {
			return inodes
		}
	}
	if meter, ok := e.backend.(backends.InodeReporter); ok {
		if inodes, err := meter.Inodes(ctx, v); err == nil && inodes.Total > 0 {
			return &inodes
		}
	}
	return nil
}

// inodesAt is nil unless a filesystem that works is mounted at dir.
func inodesAt(dir string) *backends.Inodes {
	var stat unix.Statfs_t
	if visible, _ := host.IsMountPoint(dir); !visible || unix.Statfs(dir, &stat) != nil {
		return nil
	}
	return &backends.Inodes{Total: int64(stat.Files), Used: int64(stat.Files - stat.Ffree)}
}

func (e *Engine) examineInodes(ctx context.Context, v backends.Volume) []backends.Finding {
	inodes := e.inodes(ctx, v)
	if inodes == nil || inodes.Total-inodes.Used > inodes.Total/lowSpaceShare {
		return nil
	}
	return []backends.Finding{{
		Check: "inodes", Subject: v.Labels.Name, Severity: backends.Warning,
		Problem: fmt.Sprintf("it has used %d of its %d inodes, and with none left a new file fails with \"No space left on device\"", inodes.Used, inodes.Total),
		Remedy:  "grow it, which adds inodes, or remove files; for many small files, give a class a lower bytesPerInode",
	}}
}
