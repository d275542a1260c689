package host

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const volumeFlags = unix.MS_NODEV | unix.MS_NOSUID

// Check fails unless this process can mount volumes and recognise its mounts.
func Check() error {
	if uid := os.Geteuid(); uid != 0 {
		return backends.ErrDenied.Errorf("this needs root, and is running as uid %d; run it with sudo", uid)
	}
	// Without this attribute, a bind mount looks like a plain directory.
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, "/", unix.AT_STATX_DONT_SYNC, 0, &stat)
	if err != nil || stat.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		return backends.ErrUnavailable.Errorf("this kernel's statx does not report mount points; Stowage needs Linux 5.8 or later")
	}
	return nil
}

// IsMountPoint reports whether something is mounted at path. It does not read the mount table, and does not block on a
// dead server.
func IsMountPoint(path string) (bool, error) {
	var stat unix.Statx_t
	switch err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, 0, &stat); {
	case err == nil:
		return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0, nil
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
		return false, nil
	case errors.Is(err, unix.ENOTCONN), errors.Is(err, unix.ESTALE), errors.Is(err, unix.EIO), errors.Is(err, unix.EACCES), errors.Is(err, unix.EHOSTDOWN):
		return true, nil // a filesystem that has failed
	default:
		return false, &fs.PathError{Op: "statx", Path: path, Err: err}
	}
}

// IsReadOnly reports whether the mount that holds path refuses writes.
func IsReadOnly(path string) (bool, error) {
	flags, err := mountFlags(path)
	return flags&unix.ST_RDONLY != 0, err
}

func mountFlags(path string) (int64, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return 0, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	return stat.Flags, nil
}

// MountSource mounts an open volume, writable, at dir. Mounts of one device
// share one filesystem in the kernel, so this is safe while it is in use.
func MountSource(source backends.Source, l backends.Labels, dir string) error {
	return MountSourceWith(source, l, dir, 0)
}

// MountSourceWith is MountSource with additional mount(2) flags and filesystem options. They apply only to a device.
func MountSourceWith(source backends.Source, l backends.Labels, dir string, flags uintptr, options ...string) error {
	if source.Device == "" {
		return mount(source.Dir, dir, "", unix.MS_BIND, "")
	}
	switch {
	case l.FSType == "ext4" && source.Zeroed:
		// Zeroing inode tables through a loop device punches holes in its file.
		options = append(options, "noinit_itable")
	case l.FSType == "xfs" && l.Origin != "":
		// A copy has its source's UUID, which cannot be changed while its log is dirty, and xfs refuses to mount
		// duplicates.
		options = append(options, "nouuid")
	}
	err := mount(source.Device, dir, l.FSType, volumeFlags|flags, strings.Join(options, ","))
	if errors.Is(err, unix.ENODEV) {
		return backends.ErrUnavailable.Errorf("this kernel has no %[1]s; load it with `modprobe %[1]s`", l.FSType)
	}
	return err
}

// Publish bind-mounts staging at dir. It sets the mount flags on staging first, so that dir is never visible without
// them.
func Publish(staging, dir string, readOnly bool) error {
	if readOnly {
		return PublishWith(staging, dir, unix.MS_RDONLY)
	}
	return PublishWith(staging, dir, 0)
}

// PublishWith is Publish with any per-mount flags, such as MS_NOEXEC.
func PublishWith(staging, dir string, flags uintptr) error {
	current, err := mountFlags(staging)
	if err != nil {
		return err
	}
	flags |= unix.MS_REMOUNT | unix.MS_BIND | volumeFlags
	if current&unix.ST_NOEXEC != 0 {
		flags |= unix.MS_NOEXEC
	}
	if err := mount("", staging, "", flags, ""); err != nil {
		return err
	}
	// Make the mount private, or whatever is later mounted below dir would propagate into the pool's directory.
	if err := mount("", staging, "", unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	return mount(staging, dir, "", unix.MS_BIND, "")
}

func mount(source, dir, fsType string, flags uintptr, options string) error {
	if err := unix.Mount(source, dir, fsType, flags, options); err != nil {
		return fmt.Errorf("mounting %s at %s: %w", source, dir, err)
	}
	return nil
}

// Unmount removes every mount at dir, and succeeds if there is none. It never accesses the mounted filesystem, which
// would hang on a dead server, and never lazily detaches one that is in use.
func Unmount(dir string) error {
	// Retry EBUSY for a moment, because the kubelet briefly opens volumes to measure them.
	const pause, timeout = 10 * time.Millisecond, 300 * time.Millisecond
	for waited := time.Duration(0); ; {
		switch err := unix.Unmount(dir, unix.UMOUNT_NOFOLLOW); {
		case err == nil:
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
			return nil
		case errors.Is(err, unix.EBUSY) && waited < timeout:
			time.Sleep(pause)
			waited += pause
		case errors.Is(err, unix.EBUSY):
			return backends.ErrInUse.Errorf("%[1]s is busy: a process is using it, or something is mounted below it; `fuser -vm %[1]s` lists the processes", dir)
		default:
			return fmt.Errorf("unmounting %s: %w", dir, err)
		}
	}
}

// Disconnect lazily unmounts dir, with MNT_DETACH. The filesystem lives on for as long as anything else has it open or
// mounted.
func Disconnect(dir string) error {
	err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("unmounting %s: %w", dir, err)
	}
	return nil
}

// RemoveMountPoint calls Disconnect and then removes dir, so that a client which a killed call started cannot still
// mount there. On a read-only filesystem, dir is left in place.
func RemoveMountPoint(dir string) error {
	const attempts = 3
	var err error = unix.EBUSY
	for n := 0; n < attempts && errors.Is(err, unix.EBUSY); n++ {
		err = cmp.Or(Disconnect(dir), os.Remove(dir))
	}
	if errors.Is(err, unix.EROFS) {
		return nil
	}
	return IgnoreMissing(err)
}

// Contains reports whether path is dir or lies below it. Both must be clean.
func Contains(dir, path string) bool {
	return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}
