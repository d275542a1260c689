package host

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"stowage/backends"
)

// deviceNode is a block device's file in /dev.
type deviceNode struct {
	path string

	// number is the device's own number, and filesystem is the device number of /dev.
	number, filesystem uint64
}

// deviceNodes are the device files that have been published for a raw block volume. The kernel does not report who uses
// a device, so these methods search all of the machine's processes and mounts.
type deviceNodes []deviceNode

// nodes returns the device files of the holder and of the device under it. It returns ErrNoLoop if the holder does not
// exist.
func (h Holder) nodes() (deviceNodes, error) {
	loop, err := h.Open()
	if err != nil {
		return nil, err
	}
	defer loop.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(loop.Fd()), &stat); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	return deviceNodes{{loop.Name(), stat.Rdev, stat.Dev}, {h.Path, h.Device, stat.Dev}}, nil
}

func (nodes deviceNodes) has(number uint64) bool {
	return slices.ContainsFunc(nodes, func(n deviceNode) bool { return n.number == number })
}

// isBoundBy reports whether m is a bind mount of one of the device files.
func (nodes deviceNodes) isBoundBy(m *mountinfo.Info) bool {
	name := filepath.Base(strings.TrimSuffix(m.Root, "//deleted"))
	return slices.ContainsFunc(nodes, func(n deviceNode) bool {
		return name == filepath.Base(n.path) && unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == n.filesystem
	})
}

// isOpenIn reports whether a process has one of the devices open through a bind mount, or through a device file of its
// own, as a container has. An open through /dev does not count, because it may be that of udev, or of the storage's
// client, such as rbd-nbd.
func (nodes deviceNodes) isOpenIn(process string) bool {
	descriptors, _ := os.ReadDir(filepath.Join(process, "fd")) // it may have exited
	return slices.ContainsFunc(descriptors, func(descriptor os.DirEntry) bool {
		var stat unix.Statx_t
		err := unix.Statx(unix.AT_FDCWD, filepath.Join(process, "fd", descriptor.Name()), unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat)
		if err != nil || stat.Mode&unix.S_IFMT != unix.S_IFBLK || !nodes.has(unix.Mkdev(stat.Rdev_major, stat.Rdev_minor)) {
			return false
		}
		return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 || unix.Mkdev(stat.Dev_major, stat.Dev_minor) != nodes[0].filesystem
	})
}

// stackedLoops returns the loop devices, other than the holder, that are backed by one of the devices. The kubelet
// creates one for each pod.
func (nodes deviceNodes) stackedLoops(mounts []*mountinfo.Info) (loops []string) {
	isOurs := map[string]bool{}
	for _, n := range nodes {
		isOurs[n.path] = true
	}
	// Compare names only. A stat of another loop device's backing file would hang if that file's server is dead.
	for loop, file := range LoopFiles {
		isBind := slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == file && nodes.isBoundBy(m) })
		if !isOurs[loop] && (isOurs[file] || isBind) {
			loops = append(loops, loop)
		}
	}
	return loops
}

// checkUnused returns ErrInUse if a device is bound, mounted or open, in any mount namespace.
func (nodes deviceNodes) checkUnused() error {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return fmt.Errorf("reading the mount table: %w", err)
	}
	if err := checkNamespaces(mounts, nodes.isBoundBy); err != nil {
		return err
	}
	for _, n := range nodes {
		// Ignore the error: a device whose client is dead may fail to open at all.
		if exclusive, _ := isOpenedExclusively(n.path); exclusive {
			return backends.ErrInUse.Errorf("%s is still mounted, or is part of another device, perhaps in a container; undo that first", n.path)
		}
	}
	processes, err := filepath.Glob("/proc/[0-9]*")
	if i := slices.IndexFunc(processes, nodes.isOpenIn); i >= 0 {
		return backends.ErrInUse.Errorf("process %s still has the volume's device open; stop it first", filepath.Base(processes[i]))
	}
	if loops := nodes.stackedLoops(mounts); len(loops) > 0 {
		return backends.ErrInUse.Errorf("%[1]s still has the volume's device; if nothing needs it, run `losetup --detach %[1]s`", loops[0])
	}
	return err
}

// isOpenedExclusively reports whether a filesystem, a tool or a stacked device has the device open with O_EXCL.
func isOpenedExclusively(device string) (bool, error) {
	f, err := os.OpenFile(device, os.O_RDONLY|unix.O_EXCL, 0)
	if errors.Is(err, unix.EBUSY) {
		return true, nil
	}
	if err != nil {
		return false, err
	}
	return false, f.Close()
}

// IsDeviceBusy reports whether a device is mounted, in any mount namespace,
// or held by a tool such as e2fsck, or by a [Holder].
func IsDeviceBusy(device string) (bool, error) {
	exclusive, openErr := isOpenedExclusively(device)
	var stat unix.Stat_t
	if exclusive || unix.Stat(device, &stat) != nil {
		return exclusive, openErr
	}
	if held, err := (Holder{Device: stat.Rdev}).Exists(); held || err != nil {
		return held, err
	}
	return false, openErr
}
