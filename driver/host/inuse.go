package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"stowage/backends"
)

// CheckUnmounted returns ErrInUse if anything is mounted in the tree at path, or
// any part of the tree is mounted elsewhere, in any mount namespace. It reads
// every mount table on the node.
func CheckUnmounted(path string) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	var parent unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, filepath.Dir(path), 0, unix.STATX_MNT_ID, &parent); err != nil {
		return &fs.PathError{Op: "statx", Path: filepath.Dir(path), Err: err}
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return fmt.Errorf("reading the mount table: %w", err)
	}
	var parentMount mountinfo.Info
	for _, m := range mounts {
		if uint64(m.ID) == parent.Mnt_id {
			parentMount = *m
		}
		if Contains(path, m.Mountpoint) {
			return backends.ErrInUse.Errorf("the mount at %s involves %s; unmount it first", m.Mountpoint, path)
		}
	}
	if parentMount.Mountpoint == "" {
		// In a chroot to a plain directory, the mount table omits the mount that holds path. Only the end of its path
		// within the filesystem is known, so match on that.
		return checkNamespaces(mounts, func(m *mountinfo.Info) bool { return strings.Contains(m.Root+"/", path+"/") })
	}
	inFilesystem := filepath.Join(parentMount.Root, strings.TrimPrefix(path, parentMount.Mountpoint))
	return checkNamespaces(mounts, func(m *mountinfo.Info) bool {
		return m.Major == parentMount.Major && m.Minor == parentMount.Minor && Contains(inFilesystem, m.Root)
	})
}

// CheckShareUnmounted is CheckUnmounted for a directory of a network filesystem, given by its path within that
// filesystem, or by the end of that path. It checks the mounts of all clients, because each may have its own device number.
func CheckShareUnmounted(path string) error {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return fmt.Errorf("reading the mount table: %w", err)
	}
	return checkNamespaces(mounts, func(m *mountinfo.Info) bool {
		if m.FSType == "ceph" {
			// The source does not count, since that of a snapshot's client is the directory that the snapshot was taken of.
			return strings.Contains(m.Root+"/", path+"/")
		}
		// NFS gives "/" as the root of every mount, and has the directory in the source.
		return isShareClient(m.FSType) && (strings.Contains(m.Root+"/", path+"/") || strings.Contains(m.Source+"/", path+"/"))
	})
}

// isShareClient is true of the kernel's network filesystems, and of FUSE, which may be one.
func isShareClient(fsType string) bool {
	return strings.HasPrefix(fsType, "fuse") || slices.Contains([]string{"nfs", "nfs4", "cifs", "smb3", "ceph"}, fsType)
}

// checkNamespaces returns ErrInUse if there is a matching mount in own, which is this process's mount table, or in any
// other mount namespace.
func checkNamespaces(own []*mountinfo.Info, matches func(*mountinfo.Info) bool) error {
	check := func(mounts []*mountinfo.Info, where string) error {
		for _, m := range mounts {
			if matches(m) {
				return backends.ErrInUse.Errorf("the volume is still mounted at %s%s; unmount it, or stop what uses it, first", m.Mountpoint, where)
			}
		}
		return nil
	}
	if err := check(own, ""); err != nil {
		return err
	}
	processes, err := ReadDir("/proc")
	if err != nil {
		return err
	}
	seen := map[string]bool{mountViewOf("self"): true}
	for _, process := range processes {
		if pid := process.Name(); pid[0] >= '1' && pid[0] <= '9' {
			view := mountViewOf(pid)
			if seen[view] {
				continue
			}
			mounts, err := readMounts("/proc/" + pid + "/mountinfo")
			if hasExited(err) {
				continue
			}
			if err = errors.Join(err, check(mounts, " for process "+pid)); err != nil {
				return err
			}
			seen[view] = view != ""
		}
	}
	// A mount namespace that is bind-mounted on a file stays alive without any process.
	for _, m := range own {
		if m.FSType == "nsfs" && strings.HasPrefix(m.Root, "mnt:") {
			mounts, err := mountsOfNamespace(m.Mountpoint)
			if err = errors.Join(err, check(mounts, " in the mount namespace "+m.Mountpoint)); err != nil {
				return err
			}
		}
	}
	return nil
}

// mountViewOf returns a string that is equal for processes that see the same mounts: their mount namespace and root
// directory. It returns "" if the namespace cannot be read.
func mountViewOf(pid string) string {
	namespace, err := os.Readlink("/proc/" + pid + "/ns/mnt")
	if err != nil {
		return ""
	}
	root, _ := os.Readlink("/proc/" + pid + "/root")
	return namespace + root
}

func hasExited(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL)
}

func readMounts(table string) ([]*mountinfo.Info, error) {
	f, err := os.Open(table)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return mountinfo.GetMountsFromReader(f, nil)
}

// mountsOfNamespace reads the mount table of the namespace that is bound at file, by moving a thread into it. It opens
// /proc beforehand, because the namespace may not have one.
func mountsOfNamespace(file string) (mounts []*mountinfo.Info, err error) {
	namespace, err := os.Open(file)
	if err != nil {
		return nil, IgnoreMissing(err)
	}
	defer namespace.Close()
	proc, err := os.Open("/proc")
	if err != nil {
		return nil, err
	}
	defer proc.Close()
	onThrowawayThread(func() {
		if err = unix.Unshare(unix.CLONE_FS); err == nil {
			err = errors.Join(unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS), proc.Chdir())
		}
		if err == nil {
			mounts, err = readMounts("thread-self/mountinfo")
		}
	})
	if err != nil {
		return nil, fmt.Errorf("reading the mounts of the namespace %s: %w", file, err)
	}
	return mounts, nil
}

// onThrowawayThread runs op on an OS thread that exits afterwards, so that op may change the thread's namespaces. It
// never uses the main thread, whose namespaces /proc shows for the whole process.
func onThrowawayThread(op func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			op()
			return
		}
		onThrowawayThread(op)
		runtime.UnlockOSThread()
	}()
	<-done
}
