package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

// A rollback exchanges the volume's directory with that of a draft. The old volume then has the draft's hidden name,
// under which Sweep would delete it. keptFile tells Sweep to make it a snapshot instead.
const keptFile = "kept.json"

// keptNote is the content of keptFile. It takes effect only in the hidden directory of DraftKey, which is to say after
// the exchange.
type keptNote struct {
	host.Versioned
	DraftKey string          `json:"draftKey"`
	Key      string          `json:"key"`
	Labels   backends.Labels `json:"labels"`
}

// LastUse returns text that changes whenever the image does. A missing image is not an error, because a rollback is
// how it is restored.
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
	// A volume from the first release has no Lineage label, so compare the filesystems' UUIDs to tell it from an
	// earlier volume of the same name.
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

// filesystemID returns the UUID of the image's filesystem, or "" if it cannot be read.
func (b backend) filesystemID(key string) (id string) {
	_ = b.withImage(key, func(image *os.File) error {
		super, err := host.ReadSuperblock(image)
		id = super.ID
		return err
	})
	return id
}

func (b backend) Swap(ctx context.Context, r backends.Rollback, s backends.Swap) error {
	if err := cmp.Or(s.Check(), b.checkUndoNameFree(ctx, s.Kept)); err != nil {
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
	if err := b.copySharedMark(r.DraftKey, r.Volume.Key); err != nil {
		return err
	}
	if err := host.WriteDocument(filepath.Join(volume, keptFile), &keptNote{DraftKey: r.DraftKey, Key: s.Kept.Key, Labels: s.Kept.Labels}); err != nil {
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

// copySharedMark marks the key to as sharing blocks if the key from does. It is for an image that is about to get
// another key.
func (b backend) copySharedMark(from, to string) error {
	if _, err := os.Lstat(filepath.Join(b.sharersDir(), from)); err != nil {
		return host.IgnoreMissing(err)
	}
	return b.markShared(to)
}

// Sweep removes a key's hidden directory. If that holds a volume which a rollback has replaced, Sweep makes it a
// snapshot instead.
func (b backend) Sweep(ctx context.Context, key string) error {
	dir := b.DebrisDir(key)
	if err := cmp.Or(host.CheckDir(b.Dir), host.CheckDir(dir)); err != nil {
		return host.IgnoreMissing(err)
	}
	var k keptNote
	if err := host.ReadDocument(filepath.Join(dir, keptFile), &k); host.IgnoreMissing(err) != nil {
		return err
	}
	if k.DraftKey != key || !backends.IsKey(k.Key) {
		return b.Catalog.Sweep(ctx, key)
	}
	return b.keepAsSnapshot(dir, k)
}

// checkUndoNameFree refuses a snapshot's name if an interrupted rollback has yet to keep an old volume under it.
// If another snapshot took the name, Sweep could never finish that rollback.
func (b backend) checkUndoNameFree(ctx context.Context, s backends.Spec) error {
	if !s.Snapshot || !strings.Contains(s.Labels.Name, ".undo-") {
		return nil
	}
	taken := backends.ErrInUse.Errorf("nothing was changed: an interrupted rollback keeps what it replaced as %s; run `stowage gc`, and try again", s.Labels.Name)
	keys, err := b.Debris(ctx)
	if err != nil {
		return err
	}
	for _, key := range keys {
		var k keptNote
		if err := host.ReadDocument(filepath.Join(b.DebrisDir(key), keptFile), &k); host.IgnoreMissing(err) != nil && !host.IsUnreadable(err) {
			return err
		}
		if k.DraftKey == key && k.Key == s.Key {
			return taken
		}
	}
	// Sweep does not take the snapshot's lock, so it may have finished since the caller looked.
	if err := host.CheckDir(b.Path(s.Key, "")); err != nil {
		return host.IgnoreMissing(err)
	}
	return taken
}

// keepAsSnapshot turns the replaced volume in dir into a snapshot.
func (b backend) keepAsSnapshot(dir string, k keptNote) error {
	// Make the exchange durable first. Otherwise a crash could bring this directory back as the volume, with a
	// snapshot's labels.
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
	if err := host.IgnoreMissing(trimToSnapshot(filepath.Join(dir, imageFile))); err != nil {
		return err
	}
	if err := b.copySharedMark(backends.Key(b.pool, k.Labels.Origin), k.Key); err != nil {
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

// trimToSnapshot makes a volume's image read-only, and frees the space that was reserved for it but never written.
func trimToSnapshot(path string) error {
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
		_ = fallocate(image, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, unwritten) // if this fails, they only waste space
	}
	return cmp.Or(image.Chmod(snapshotMode), image.Sync())
}
