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

// ReplaceFile replaces path atomically. It writes a temporary file beside it, syncs that and renames it, so that
// neither a reader nor a crash can see half of the data. The caller must be the only writer, and must call Sync on the
// directory if the change has to survive a crash.
func ReplaceFile(path string, data []byte, mode fs.FileMode) error {
	temp := filepath.Join(filepath.Dir(path), DraftName(filepath.Base(path)))
	f, err := OpenNoFollow(temp, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err = cmp.Or(err, f.Chmod(mode), f.Sync(), f.Close()); err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
	}
	return err
}

// DraftName returns the name of the temporary file that ReplaceFile writes for name, and may leave behind if it is
// killed.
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

// Flush writes out all cached data of the filesystem that holds dir.
func Flush(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(f.Fd())))
}

// OpenNoFollow opens one of the pool's own files. It refuses a symbolic link, which Stowage would not have put there.
func OpenNoFollow(path string, flags int) (*os.File, error) {
	f, err := os.OpenFile(path, flags|unix.O_NOFOLLOW, 0o600)
	if errors.Is(err, unix.ELOOP) {
		return nil, errUnexpectedFile(path)
	}
	return f, err
}

// CheckDir fails unless path is a directory itself, rather than a link to one.
func CheckDir(path string) error {
	info, err := os.Lstat(path)
	if err == nil && !info.IsDir() {
		return errUnexpectedFile(path)
	}
	return err
}

// MakeDir creates a directory and its parents with mode 0700. If path exists, it must pass CheckDir.
func MakeDir(path string) error {
	err := CheckDir(path)
	if errors.Is(err, fs.ErrNotExist) {
		return os.MkdirAll(path, 0o700)
	}
	return err
}

func errUnexpectedFile(path string) error {
	return backends.ErrInvalid.Errorf("%s is a symbolic link or another file that Stowage did not put there; move it away", path)
}

// ReadDir is os.ReadDir for one of the pool's own directories. It treats a missing directory as empty, and refuses a
// symbolic link.
func ReadDir(path string) ([]fs.DirEntry, error) {
	if err := CheckDir(path); err != nil {
		return nil, IgnoreMissing(err)
	}
	entries, err := os.ReadDir(path)
	return entries, IgnoreMissing(err)
}

// FollowLinks resolves the symbolic links in as much of an absolute path as exists.
func FollowLinks(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if path == "/" {
		return path
	}
	return filepath.Join(FollowLinks(filepath.Dir(path)), filepath.Base(path))
}

// MayExist returns false only if path is known not to exist. A dangling link counts as existing, and so does a path
// that cannot be checked, so that an error is never mistaken for absence.
func MayExist(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// IgnoreMissing returns nil if err says that a path does not exist, and otherwise err.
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
	// A filesystem that does not support these flags returns an error and zero.
	if flags, _ := unix.IoctlGetUint32(int(f.Fd()), unix.FS_IOC_GETFLAGS); flags&immutable != 0 {
		return unix.IoctlSetPointerInt(int(f.Fd()), unix.FS_IOC_SETFLAGS, int(flags&^immutable))
	}
	return nil
}

// FilesystemSpace measures the filesystem that holds path or, if path does not exist, its nearest existing parent. Free
// excludes the blocks that are reserved for root, as the kubelet's figure does.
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
