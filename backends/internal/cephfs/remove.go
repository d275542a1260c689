package cephfs

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

// deletedDir is the name that dataDir gets when its volume is deleted.
const deletedDir = "deleted"

// RemoveDebris removes what the links of a deleted volume, or of a draft, lead to, and then the links.
func (filesystem) RemoveDebris(ctx context.Context, s sharedfs.Store, dir string) error {
	if err := removeSnapshot(ctx, s, dir); err != nil {
		return err
	}
	v, err := readSubvolume(s, dir)
	if err == nil && v.key != catalog.KeyOf(dir) {
		return backends.ErrConflict.Errorf("the pool's catalogue is damaged: %s leads to the subvolume of another volume, %s", catalog.KeyOf(dir), v.name)
	}
	if err == nil {
		err = v.removeData(ctx)
	}
	if host.IgnoreMissing(err) != nil {
		return err
	}
	return catalog.RemoveTree(ctx, dir)
}

// removeData leaves the directories for as long as there are snapshots. Ceph 16 denies a
// user who is restricted to a path the files of a snapshot whose directory has been removed.
func (v subvolume) removeData(ctx context.Context) error {
	deleted := filepath.Join(v.dir(), deletedDir)
	if err := host.IgnoreMissing(os.Rename(v.data(), deleted)); err != nil {
		return err
	}
	if isRemoved, err := v.removeIfUnused(ctx); isRemoved || err != nil {
		return err
	}
	// This only frees space early. Whatever it cannot remove goes with the last snapshot.
	return filepath.WalkDir(deleted, func(path string, entry fs.DirEntry, _ error) error {
		if entry != nil && !entry.IsDir() {
			_ = unix.Unlink(path)
		}
		return ctx.Err()
	})
}

// removeIfUnused removes a subvolume whose volume and snapshots have all been deleted. Each of
// those calls it afterwards, so the last one finds the others gone, and no lock is needed.
func (v subvolume) removeIfUnused(ctx context.Context) (isRemoved bool, _ error) {
	if _, err := os.Lstat(v.data()); !os.IsNotExist(err) {
		return false, err
	}
	snapshots, err := os.ReadDir(filepath.Join(v.dir(), snapDir))
	// Ceph also lists the snapshots of parent directories, with an underscore.
	isOwn := func(snap fs.DirEntry) bool { return !strings.HasPrefix(snap.Name(), "_") }
	if err = host.IgnoreMissing(err); err != nil || slices.ContainsFunc(snapshots, isOwn) {
		return false, err
	}
	return true, host.IgnoreMissing(catalog.RemoveTree(ctx, v.top))
}

// removeSnapshot removes the snapshot of a volume or of a draft, if it has one, and then the link to it.
func removeSnapshot(ctx context.Context, s sharedfs.Store, volumeDir string) error {
	snap, err := readSnapshot(s, volumeDir)
	if err != nil {
		return host.IgnoreMissing(err)
	}
	// A user who may not take snapshots is refused the removal even of one that does not exist.
	if _, err = os.Lstat(snap.dir()); err == nil {
		err = os.NewSyscallError("removing the snapshot "+snap.name, unix.Rmdir(snap.dir()))
	}
	if host.IgnoreMissing(err) != nil {
		return err
	}
	if _, err := snap.of.removeIfUnused(ctx); err != nil {
		return err
	}
	return os.Remove(filepath.Join(volumeDir, snapshotLink))
}
