package host

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// formatVersion is written into every document. Raise it only with a migration.
const formatVersion = 1

// Versioned is embedded by whatever is stored with WriteDocument.
type Versioned struct {
	Version int `json:"version"`
}

func (v *Versioned) header() *Versioned { return v }

// Document is a pointer to a struct that embeds Versioned.
type Document interface{ header() *Versioned }

// WriteDocument replaces path with doc as JSON, atomically.
func WriteDocument(path string, doc Document) error {
	doc.header().Version = formatVersion
	data, err := json.MarshalIndent(doc, "", "  ")
	if err != nil {
		return fmt.Errorf("encoding %s: %w", path, err)
	}
	return ReplaceFile(path, append(data, '\n'), 0o600)
}

// ReadDocument fills doc from a file that WriteDocument wrote.
func ReadDocument(path string, doc Document) error {
	f, err := OpenNoFollow(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := io.ReadAll(f)
	if err != nil {
		return err
	}
	// A newer format may not decode, but its version does.
	err = json.Unmarshal(data, doc)
	switch version := doc.header().Version; {
	case version > formatVersion:
		return backends.ErrConflict.Errorf("%s has format version %d, and this Stowage reads up to %d; install the newer Stowage again", path, version, formatVersion)
	case err != nil:
		return fmt.Errorf("%s is damaged: %w", path, err)
	case version < 1:
		return fmt.Errorf("%s is damaged: it has no format version", path)
	}
	return nil
}

// ReplaceFile writes a dot-file beside path, syncs it and renames it, so that
// no reader and no crash finds path half written. The caller must be the only
// writer, and calls Sync on the directory if the change must survive a crash.
func ReplaceFile(path string, data []byte, mode fs.FileMode) error {
	draft := filepath.Join(filepath.Dir(path), DraftName(filepath.Base(path)))
	f, err := OpenNoFollow(draft, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err = cmp.Or(err, f.Chmod(mode), f.Sync(), f.Close()); err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
	}
	return err
}

// DraftName is the file that a killed ReplaceFile may leave beside name.
func DraftName(name string) string { return "." + name + ".new" }

// Sync makes a file, or the entries of a directory, durable.
func Sync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Sync()
}

// OpenNoFollow opens a file that the pool owns, which is never a symbolic link.
func OpenNoFollow(path string, flags int) (*os.File, error) {
	f, err := os.OpenFile(path, flags|unix.O_NOFOLLOW, 0o600)
	if errors.Is(err, unix.ELOOP) {
		return nil, plantedError(path)
	}
	return f, err
}

// CheckDir fails unless path is a directory itself, rather than a link to one.
func CheckDir(path string) error {
	info, err := os.Lstat(path)
	if err == nil && !info.IsDir() {
		return plantedError(path)
	}
	return err
}

// MakeDir creates a private directory and its parents, and then is CheckDir.
func MakeDir(path string) error {
	err := CheckDir(path)
	if errors.Is(err, fs.ErrNotExist) {
		return os.MkdirAll(path, 0o700)
	}
	return err
}

func plantedError(path string) error {
	return backends.ErrInvalid.Errorf("%s is a symbolic link or another file that Stowage did not put there; move it away", path)
}

// ReadDir is os.ReadDir for a directory of the pool's, which may not exist yet.
func ReadDir(path string) ([]fs.DirEntry, error) {
	if err := CheckDir(path); err != nil {
		return nil, IgnoreMissing(err)
	}
	entries, err := os.ReadDir(path)
	return entries, IgnoreMissing(err)
}

// IgnoreMissing drops the error of a path that does not exist.
func IgnoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// FilesystemSpace measures the filesystem that holds path, or that would.
// Free leaves out the blocks kept for root, as the kubelet does.
func FilesystemSpace(path string) (space backends.Space, used int64, err error) {
	var stat unix.Statfs_t
	for err = unix.Statfs(path, &stat); errors.Is(err, unix.ENOENT) && path != "/"; err = unix.Statfs(path, &stat) {
		path = filepath.Dir(path)
	}
	if err != nil {
		return space, 0, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	bytes := func(blocks uint64) int64 { return int64(blocks) * stat.Frsize }
	return backends.Space{Total: bytes(stat.Blocks), Free: bytes(stat.Bavail)}, bytes(stat.Blocks - stat.Bfree), nil
}
