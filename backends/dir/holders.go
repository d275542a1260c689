package dir

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// checkNoDetachedMount fails if a process still uses the volume after `umount --lazy`. Such a mount is in no mount
// table, so this looks at every process's open files and directories. The kernel gives their paths relative to the top
// of the detached mount, which is the volume's data directory.
func checkNoDetachedMount(data string) error {
	top, err := identify(data, unix.AT_SYMLINK_NOFOLLOW)
	if err != nil {
		return nil //nolint:nilerr // nobody is using what is not there
	}
	processes, err := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		links, _ := filepath.Glob(process + "/fd/*") // it may have exited
		for _, link := range append(links, process+"/cwd", process+"/root") {
			used, err := identify(link, 0)
			if err != nil || used.device != top.device {
				continue
			}
			path, _ := os.Readlink(link)
			if ours, err := identify(filepath.Join(data, path), unix.AT_SYMLINK_NOFOLLOW); err == nil && ours == used {
				return backends.ErrInUse.Errorf("process %s is still using the volume, through a mount that has been detached; stop it first", filepath.Base(process))
			}
		}
	}
	return err
}

type fileID struct{ device, inode uint64 }

// identify uses only cached attributes, because a process may have files open on a network server that is dead.
func identify(path string, flags int) (fileID, error) {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, flags|unix.AT_STATX_DONT_SYNC|unix.AT_NO_AUTOMOUNT, unix.STATX_INO, &stat)
	return fileID{unix.Mkdev(stat.Dev_major, stat.Dev_minor), stat.Ino}, err
}
