package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

// A rollback exchanges the volume's directory with the draft's. The old one then
// lies where debris does, with a note that has Sweep make it a snapshot.
const keptFile = "kept.json"

// kept is that note. It means nothing in any other place than the debris of DraftKey.
type kept struct {
	host.Versioned
	DraftKey string          `json:"draftKey"`
	Key      string          `json:"key"`
	Labels   backends.Labels `json:"labels"`
}

var _ backends.Reverter = backend{}

// LastUse is empty for an image that is missing, which is a reason to roll back.
func (b backend) LastUse(ctx context.Context, v backends.Volume) (lastUse string, err error) {
	if err := b.requireIdle(ctx, v.Key); err != nil {
		return "", err
	}
	err = b.withImage(v.Key, func(image *os.File) error {
		var stat unix.Stat_t
		err := unix.Fstat(int(image.Fd()), &stat)
		lastUse = fmt.Sprint(stat.Ino, stat.Size, stat.Mtim)
		return os.NewSyscallError("fstat", err)
	})
	return lastUse, err
}

func (b backend) Draft(ctx context.Context, r backends.Rollback, progress func(done, total int64)) error {
	// Volumes that the first release made have no label to tell them apart.
	if now, then := b.filesystemID(r.Volume.Key), b.filesystemID(r.Snapshot.Key); r.Volume.Labels.Lineage == "" && now != "" && then != "" && now != then {
		return backends.ErrConflict.Errorf("the snapshot is of an earlier volume named %q, and this one may be somebody else's; give provision the option fromSnapshot instead", r.Volume.Labels.Name)
	}
	dir := b.DebrisDir(r.DraftKey)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	from := backends.CloneSource{Volume: r.Snapshot, Progress: progress, Hold: func(capture func() error) error { return capture() }}
	return b.copyTo(ctx, dir, from, backends.Spec{Key: r.DraftKey, Size: r.Volume.Size}, new(catalog.Entry))
}

// filesystemID is empty if the image has none that can be read.
func (b backend) filesystemID(key string) (id string) {
	_ = b.withImage(key, func(image *os.File) error {
		super, err := host.ReadSuperblock(image)
		id = super.ID
		return err
	})
	return id
}

func (b backend) Swap(_ context.Context, r backends.Rollback, s backends.Swap) error {
	if err := s.Check(); err != nil {
		return err
	}
	volume, draft := b.Path(r.Volume.Key, ""), b.DebrisDir(r.DraftKey)
	entry, err := b.Read(r.Volume.Key)
	snapshot, snapshotErr := b.Read(r.Snapshot.Key)
	if err := cmp.Or(err, snapshotErr); err != nil {
		return err
	}
	entry.Labels, entry.Size, entry.SectorSize = s.Labels, r.Volume.Size, snapshot.SectorSize
	if err := catalog.Write(draft, entry); err != nil {
		return err
	}
	if err := b.passOnSharing(r.DraftKey, r.Volume.Key); err != nil {
		return err
	}
	if err := host.WriteDocument(filepath.Join(volume, keptFile), &kept{DraftKey: r.DraftKey, Key: s.Kept.Key, Labels: s.Kept.Labels}); err != nil {
		return err
	}
	if err := host.Sync(volume); err != nil {
		return err
	}
	err = unix.Renameat2(unix.AT_FDCWD, draft, unix.AT_FDCWD, volume, unix.RENAME_EXCHANGE)
	if errors.Is(err, unix.EINVAL) {
		return backends.ErrInvalid.Errorf("the filesystem of %s cannot exchange two directories in one step; give provision the option fromSnapshot instead", b.Dir)
	} else if err != nil {
		return &os.LinkError{Op: "exchange", Old: draft, New: volume, Err: err}
	}
	if err := host.Sync(b.Dir); err != nil {
		return fmt.Errorf("the volume is rolled back, but a crash could undo that: %w", err)
	}
	return nil
}

// passOnSharing keeps an image in the pool's account when it gets another key.
func (b backend) passOnSharing(from, to string) error {
	if _, err := os.Lstat(filepath.Join(b.sharersDir(), from)); err != nil {
		return host.IgnoreMissing(err)
	}
	return b.noteSharers(to)
}

// Sweep removes debris, unless it is a volume that a rollback has replaced.
func (b backend) Sweep(ctx context.Context, key string) error {
	dir := b.DebrisDir(key)
	if err := cmp.Or(host.CheckDir(b.Dir), host.CheckDir(dir)); err != nil {
		return host.IgnoreMissing(err)
	}
	var k kept
	if err := host.ReadDocument(filepath.Join(dir, keptFile), &k); host.IgnoreMissing(err) != nil {
		return err
	}
	if k.DraftKey != key || !backends.IsKey(k.Key) {
		return b.Catalog.Sweep(ctx, key)
	}
	return b.keep(dir, k)
}

// keep makes a snapshot of a volume that has been replaced.
func (b backend) keep(dir string, k kept) error {
	// A crash must not bring it back as the volume, with a snapshot's labels.
	if err := host.Sync(b.Dir); err != nil {
		return err
	}
	entry, err := catalog.ReadDebris(dir)
	if err != nil {
		return err
	}
	entry.Labels = k.Labels
	if err := catalog.Write(dir, entry); err != nil {
		return err
	}
	if err := host.IgnoreMissing(retire(filepath.Join(dir, imageFile))); err != nil {
		return err
	}
	if err := b.passOnSharing(backends.Key(b.pool, k.Labels.Origin), k.Key); err != nil {
		return err
	}
	if err := host.IgnoreMissing(os.Remove(filepath.Join(b.sharersDir(), k.DraftKey))); err != nil {
		return err
	}
	if err := os.Rename(dir, b.Path(k.Key, "")); err != nil {
		return fmt.Errorf("keeping what a rollback replaced as %s: %w", k.Labels.Name, err)
	}
	return host.Sync(b.Dir)
}

// retire makes a volume's image a snapshot's, and gives back the space that it had reserved and never written.
func retire(path string) error {
	image, err := host.OpenNoFollow(path, os.O_RDWR)
	if err != nil {
		return err
	}
	defer image.Close()
	info, err := image.Stat()
	if err := cmp.Or(err, image.Sync()); err != nil {
		return err
	}
	_ = unix.Fadvise(int(image.Fd()), 0, 0, unix.FADV_DONTNEED) // cached pages make unwritten blocks look written
	written, err := host.WrittenExtents(image)
	if err != nil {
		return err
	}
	for _, unwritten := range without([]backends.Extent{{End: info.Size()}}, written) {
		_ = fallocate(image, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, unwritten) // failing that, they only take space
	}
	return cmp.Or(image.Chmod(snapshotMode), image.Sync())
}
