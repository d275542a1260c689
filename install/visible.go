package install

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// dirMissingFromKubelet returns the plugin directory or the pool's root, if the kubelet that would run the driver is
// in a container and does not see the node's directory at that path. Otherwise it returns "".
func dirMissingFromKubelet(p pool.Pool, pluginDir string) string {
	own, _ := host.MountNamespace()
	for _, k := range runningKubelets("/") {
		// Only root can look into a kubelet.
		if theirs, err := os.Readlink(filepath.Join(k.proc, "ns/mnt")); err != nil || theirs == own {
			continue
		}
		if watched, err := k.pluginDir(); err != nil || host.FollowLinks(watched.Path) != host.FollowLinks(pluginDir) {
			continue
		} else if k.lacks(watched.Path) {
			return watched.Path
		}
		if k.lacks(p.Dir()) {
			return p.Root
		}
	}
	return ""
}

// lacks reports whether it is certain that the kubelet sees something else at dir than this process does. For a
// directory that does not exist yet, it checks the nearest one above.
func (k kubelet) lacks(dir string) bool {
	var ours, theirs unix.Stat_t
	if err := unix.Stat(dir, &ours); err != nil {
		return errors.Is(err, fs.ErrNotExist) && k.lacks(filepath.Dir(dir))
	}
	root, err := os.Open(filepath.Join(k.proc, "root"))
	if err != nil {
		return false
	}
	defer root.Close()
	// An absolute link must lead to the kubelet's own root, and not to ours.
	fd, err := unix.Openat2(int(root.Fd()), dir, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	defer unix.Close(fd)
	return unix.Fstat(fd, &theirs) == nil && (ours.Dev != theirs.Dev || ours.Ino != theirs.Ino)
}

const missingDirRemedy = "mount that directory into the kubelet's container at the same path, or choose one that it has, such as one below /var/lib/kubelet"

func missingDirError(dir string) error {
	return backends.ErrUnavailable.Errorf("the kubelet runs in a container that does not have this node's %s", dir)
}
