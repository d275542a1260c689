package csi

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
)

// removeMountPoint removes a directory or a file only if it is empty, so it never removes data. It resolves absolute
// symlinks within the node's root, as the driver did.
func removeMountPoint(root, path string) error {
	top, err := os.Open(root)
	if err != nil {
		return err
	}
	defer top.Close()
	path = filepath.Clean(path)
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT}
	parent, err := -1, error(unix.EAGAIN)
	for errors.Is(err, unix.EAGAIN) { // EAGAIN means that a mount or rename raced with the lookup
		parent, err = unix.Openat2(int(top.Fd()), filepath.Dir(path), how)
	}
	if err != nil {
		return host.IgnoreMissing(err)
	}
	defer unix.Close(parent)

	name, flags := filepath.Base(path), unix.AT_REMOVEDIR
	var stat unix.Stat_t
	if unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Size == 0 {
		flags = 0
	}
	return host.IgnoreMissing(unix.Unlinkat(parent, name, flags))
}
