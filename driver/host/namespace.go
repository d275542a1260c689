package host

import (
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// MountNamespace returns the identifier of this process's mount namespace.
func MountNamespace() (string, error) {
	return os.Readlink("/proc/self/ns/mnt")
}

// IsMountPointIn is IsMountPoint as a process in the given mount namespace
// sees it. It is false if there is no such process.
func IsMountPointIn(namespace, path string) (bool, error) {
	links, err := filepath.Glob("/proc/[0-9]*/ns/mnt")
	if err != nil {
		return false, err
	}
	for _, link := range links {
		if actual, _ := os.Readlink(link); actual != namespace {
			continue
		}
		// Ask every process in the namespace, because any one of them may have exited or changed its root.
		process := filepath.Dir(filepath.Dir(link))
		if mounted, err := IsMountPoint(filepath.Join(process, "root", path)); mounted || err != nil {
			return mounted, err
		}
	}
	return false, nil
}

// DropMountCopies removes the copies that other mount namespaces have of a former mount at dir, by replacing the empty
// directory with a new one. A container that started with private propagation has a copy of whatever was mounted at
// that time, and the kernel drops it only when the mount point is removed: see mount_namespaces(7).
func DropMountCopies(dir string) error {
	info, err := os.Lstat(dir)
	if err != nil {
		return IgnoreMissing(err)
	}
	if err := unix.Rmdir(dir); err != nil {
		return &fs.PathError{Op: "rmdir", Path: dir, Err: err}
	}
	return os.Mkdir(dir, info.Mode().Perm())
}
