package host

import (
	"os"
	"path/filepath"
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
