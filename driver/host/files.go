package host

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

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

// FinalName undoes DraftName, and leaves any other name as it is.
func FinalName(name string) string {
	if inner := strings.TrimSuffix(strings.TrimPrefix(name, "."), ".new"); DraftName(inner) == name {
		return inner
	}
	return name
}

// Sync makes a file, or the entries of a directory, durable.
func Sync(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Sync()
}

// Flush writes out all that is cached of the filesystem at dir.
func Flush(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(f.Fd())))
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

// FollowLinks resolves as much of an absolute path as exists.
func FollowLinks(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if path == "/" {
		return path
	}
	return filepath.Join(FollowLinks(filepath.Dir(path)), filepath.Base(path))
}

// IgnoreMissing drops the error of a path that does not exist.
func IgnoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// MakeMutable clears a directory's immutable flag, if it has it.
func MakeMutable(dir string) error {
	const immutable = 0x10 // FS_IMMUTABLE_FL
	f, err := OpenNoFollow(dir, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	// A filesystem with no such flags reports none.
	if flags, _ := unix.IoctlGetUint32(int(f.Fd()), unix.FS_IOC_GETFLAGS); flags&immutable != 0 {
		return unix.IoctlSetPointerInt(int(f.Fd()), unix.FS_IOC_SETFLAGS, int(flags&^immutable))
	}
	return nil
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
