package host

import (
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// MountNamespace identifies this process's view of the mounts.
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
		if theirs, _ := os.Readlink(link); theirs != namespace {
			continue
		}
		// A process may exit under us, or have changed its root, so one "no" is not enough.
		process := filepath.Dir(filepath.Dir(link))
		if mounted, err := IsMountPoint(filepath.Join(process, "root", path)); mounted || err != nil {
			return mounted, err
		}
	}
	return false, nil
}

// DropMountCopies replaces an empty directory with a new one. A container that
// started with a private view of dir has a copy of what was mounted there then, and
// the kernel takes that away only once the mount point is removed: see mount_namespaces(7).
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
