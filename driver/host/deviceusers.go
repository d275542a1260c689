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

// deviceNode is a block device's own node, in /dev.
type deviceNode struct {
	path string

	// number is the device's, and filesystem that of /dev.
	number, filesystem uint64
}

// deviceNodes are devices that callers have been given. The kernel does not say
// who uses a device, so these methods look through all of the node's processes.
type deviceNodes []deviceNode

// nodes returns the holder's device and the one that it holds, or else ErrNoLoop.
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

// isBoundBy reports whether a mount is a bind of one of the nodes.
func (nodes deviceNodes) isBoundBy(m *mountinfo.Info) bool {
	name := filepath.Base(strings.TrimSuffix(m.Root, "//deleted"))
	return slices.ContainsFunc(nodes, func(n deviceNode) bool {
		return name == filepath.Base(n.path) && unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == n.filesystem
	})
}

// isOpenIn reports whether a process has one of the devices open through a bind, or through a node
// of its own, as a container has. Through /dev it may be udev, or the storage's client, such as rbd-nbd.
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

// loopsOnTop returns the loop devices, other than the holder, that have one of the
// devices as their file. The kubelet sets one up for each pod.
func (nodes deviceNodes) loopsOnTop(mounts []*mountinfo.Info) (loops []string) {
	isOurs := map[string]bool{}
	for _, n := range nodes {
		isOurs[n.path] = true
	}
	// It goes by names, since to look at another loop device's file would wait for its server, which may be dead.
	attributes, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, attribute := range attributes {
		text, _ := os.ReadFile(attribute) // the device may be going
		loop, file := "/dev/"+filepath.Base(filepath.Dir(filepath.Dir(attribute))), strings.TrimSuffix(string(text), "\n")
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
		// A device whose client is dead may not even open.
		if claimed, _ := isClaimed(n.path); claimed {
			return backends.ErrInUse.Errorf("%s is still mounted, or is part of another device, perhaps in a container; undo that first", n.path)
		}
	}
	processes, err := filepath.Glob("/proc/[0-9]*")
	if i := slices.IndexFunc(processes, nodes.isOpenIn); i >= 0 {
		return backends.ErrInUse.Errorf("process %s still has the volume's device open; stop it first", filepath.Base(processes[i]))
	}
	if loops := nodes.loopsOnTop(mounts); len(loops) > 0 {
		return backends.ErrInUse.Errorf("%[1]s still has the volume's device; if nothing needs it, run `losetup --detach %[1]s`", loops[0])
	}
	return err
}

// isClaimed reports whether a filesystem, a tool or a device on top has the device to itself.
func isClaimed(device string) (bool, error) {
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
	claimed, claimErr := isClaimed(device)
	var stat unix.Stat_t
	if claimed || unix.Stat(device, &stat) != nil {
		return claimed, claimErr
	}
	if held, err := (Holder{Device: stat.Rdev}).Exists(); held || err != nil {
		return held, err
	}
	return false, claimErr
}
