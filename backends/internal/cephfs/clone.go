package cephfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

const (
	// snapDir is in every directory of CephFS. Making a directory in it takes a snapshot.
	snapDir = ".snap"

	// snapshotLink, in a volume's directory of the catalogue, names the Ceph snapshot that belongs to it.
	snapshotLink = "snapshot"
)

// snapshot is a Ceph snapshot. Its name is the key of the volume that it belongs to.
type snapshot struct {
	of   subvolume
	name string
}

func (s snapshot) dir() string  { return filepath.Join(s.of.dir(), snapDir, s.name) }
func (s snapshot) data() string { return filepath.Join(s.dir(), dataDir) }

// readSnapshot takes a volume's directory in the catalogue. Its error is fs.ErrNotExist if that has no snapshot.
func readSnapshot(s sharedfs.Store, volumeDir string) (snapshot, error) {
	text, err := os.Readlink(filepath.Join(volumeDir, snapshotLink))
	if err != nil {
		return snapshot{}, err
	}
	source, name, _ := strings.Cut(text, "/")
	if name != catalog.KeyOf(volumeDir) {
		return snapshot{}, backends.ErrConflict.Errorf("the pool's catalogue is damaged: %s leads to the snapshot of another volume, %s", catalog.KeyOf(volumeDir), backends.Quote(text))
	}
	of, err := subvolumeNamed(s, source)
	return snapshot{of, name}, err
}

// Clone starts with a Ceph snapshot, which takes an instant and is read-only. That is the whole of a copy that
// will only be read. For any other its files are copied, as Ceph's own clones are, since CephFS cannot share them.
func (b backend) Clone(ctx context.Context, from backends.CloneSource, spec backends.Spec) (backends.Volume, error) {
	// An unfinished copy is an export's. The engine sets the mode of one whose source has never been mounted, which is a write.
	isOnlyRead := (spec.Snapshot || spec.Labels.Unfinished != "") && spec.Labels.Setup == backends.Ready
	return b.add(ctx, spec, func(s sharedfs.Store, draft string, e *catalog.Entry) error {
		e.Labels = spec.Labels
		source, err := readSubvolume(s, s.Path(from.Key, ""))
		if errors.Is(err, fs.ErrNotExist) {
			return copyOfSnapshot(ctx, s, from, draft, e.Size)
		} else if err != nil {
			return err
		}
		snap := snapshot{of: source, name: spec.Key}
		if err := os.Symlink(source.name+"/"+snap.name, filepath.Join(draft, snapshotLink)); err != nil {
			return err
		}
		if err := from.Hold(snap.take); err != nil {
			return err
		}
		host.Checkpoint("captured")
		if isOnlyRead {
			return nil
		}
		if err := snap.copyTo(ctx, s, draft, e.Size, from.Progress); err != nil {
			return err
		}
		return removeSnapshot(ctx, s, draft)
	})
}

// copyOfSnapshot always copies the files, since Ceph takes no snapshot of a snapshot.
func copyOfSnapshot(ctx context.Context, s sharedfs.Store, from backends.CloneSource, draft string, size int64) error {
	snap, err := readSnapshot(s, s.Path(from.Key, ""))
	if err != nil {
		return sourceError(from, err)
	}
	if err := snap.copyTo(ctx, s, draft, size, from.Progress); err != nil {
		return err
	}
	// Another node may have deleted it meanwhile, and a directory that is gone can read as empty.
	return from.Hold(func() error {
		now, err := readSnapshot(s, s.Path(from.Key, ""))
		if err == nil && now != snap {
			err = fs.ErrNotExist
		}
		return sourceError(from, err)
	})
}

func sourceError(from backends.CloneSource, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return backends.ErrNotFound.Errorf("%q has just been deleted", from.Labels.Name)
	}
	return err
}

func (s snapshot) take() error {
	switch err := unix.Mkdir(s.dir(), 0o700); {
	case err == nil:
		return host.Sync(s.of.dir())
	case errors.Is(err, unix.EACCES):
		return errLacksRight("take snapshots", "s")
	case errors.Is(err, unix.EPERM):
		return backends.ErrInvalid.Errorf("the filesystem allows no snapshots; run `ceph fs set FILESYSTEM allow_new_snaps true`")
	case errors.Is(err, unix.EMLINK):
		return backends.ErrInvalid.Errorf("the volume has as many snapshots as Ceph's mds_max_snaps_per_dir allows; remove one")
	default:
		return fmt.Errorf("taking a snapshot of the subvolume %s: %w", s.of.name, err)
	}
}

// copyTo gives a draft a subvolume with the snapshot's files. The quota comes last, since the source may have overshot its own.
func (s snapshot) copyTo(ctx context.Context, store sharedfs.Store, draft string, size int64, progress func(done, total int64)) error {
	v, err := makeSubvolume(store, draft, catalog.KeyOf(draft))
	if err != nil {
		return err
	}
	if err := copyTree(ctx, s.data(), v.data(), progress); err != nil {
		return err
	}
	return v.setQuota(size)
}
