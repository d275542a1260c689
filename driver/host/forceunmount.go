package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// filesystem identifies a mounted filesystem. Its device number alone is not enough, because the kernel soon reuses
// that.
type filesystem struct {
	major, minor int
	kind, source string
}

func filesystemOf(m *mountinfo.Info) filesystem {
	return filesystem{m.Major, m.Minor, m.FSType, m.Source}
}

// isWithinAny allows for NFS, where the source of a bind mount, such as a pod's subPath, ends with its directory.
func (f filesystem) isWithinAny(others map[filesystem]bool) bool {
	for other := range others {
		if f.major == other.major && f.minor == other.minor && f.kind == other.kind && Contains(other.source, f.source) {
			return true
		}
	}
	return false
}

// ForceUnmount removes every mount of the filesystems that are mounted at dirs, and of the devices of holders. It then
// stops the containers that still have them, with SIGTERM and, after grace, with SIGKILL. It spares the filesystems
// that hold keep and its parents. Use it only on a node that is shutting down.
func ForceUnmount(ctx context.Context, dirs []string, holders []Holder, keep string, grace time.Duration) error {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return fmt.Errorf("reading the mount table: %w", err)
	}
	targets := map[filesystem]bool{}
	for _, m := range mounts {
		if slices.Contains(dirs, m.Mountpoint) {
			targets[filesystemOf(m)] = true
		}
	}
	for _, m := range mounts {
		if Contains(m.Mountpoint, keep) {
			delete(targets, filesystemOf(m))
		}
	}
	var devices deviceNodes
	for _, h := range holders {
		nodes, _ := h.nodes() // Release reports a holder that cannot be opened
		devices = append(devices, nodes...)
	}
	// Make the kubelet's loop devices detach themselves when they are last closed. The kubelet would detach them, but
	// it has stopped.
	for _, path := range devices.stackedLoops(mounts) {
		if loop, _, err := OpenLoop(path); err == nil {
			_ = loop.SetAutoclear(true) // Release reports one that stays
			loop.Close()
		}
	}
	isTarget := func(m *mountinfo.Info) bool { return filesystemOf(m).isWithinAny(targets) || devices.isBoundBy(m) }

	// Unmount before signalling. The unmounts propagate to the node's own services, which have copies of its mounts, so
	// that only the containers which were given a volume are left with one.
	shortCtx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	for _, m := range slices.Backward(mounts) {
		if isTarget(m) && Poll(shortCtx, func() (bool, error) { return Unmount(m.Mountpoint) == nil, nil }) != nil {
			if err := Disconnect(m.Mountpoint); err != nil {
				return err
			}
		}
	}

	signalUsers(isTarget, devices, unix.SIGTERM, unix.SIGCONT)
	shortCtx, cancel = context.WithTimeout(ctx, grace)
	defer cancel()
	if Poll(shortCtx, func() (bool, error) { return !signalUsers(isTarget, devices), nil }) == nil {
		return nil
	}
	if err := Poll(ctx, func() (bool, error) { return !signalUsers(isTarget, devices, unix.SIGKILL), nil }); err != nil {
		return errors.Join(errors.New("a container that has a volume cannot be killed"), err)
	}
	return nil
}

// signalUsers sends signals to the processes in other mount namespaces that use a volume, and reports whether there are
// any. A process counts if it has a matching mount, or sees the same mounts as a process that has one of the devices
// open.
func signalUsers(matches func(*mountinfo.Info) bool, devices deviceNodes, signals ...unix.Signal) (found bool) {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	usesVolume := map[string]bool{}
	for _, dir := range processes {
		if len(devices) > 0 && devices.isOpenIn(dir) {
			usesVolume[mountViewOf(filepath.Base(dir))] = true
		}
	}
	usesVolume[mountViewOf("self")], usesVolume[""] = false, false
	for _, dir := range processes {
		// Signal through this descriptor, because a pid may be reused.
		proc, err := os.Open(dir)
		if err != nil {
			continue
		}
		view := mountViewOf(filepath.Base(dir))
		if _, known := usesVolume[view]; !known && view != "" {
			if mounts, err := readMounts(dir + "/mountinfo"); err == nil {
				usesVolume[view] = slices.ContainsFunc(mounts, matches)
			}
		}
		if usesVolume[view] {
			found = true
			for _, signal := range signals {
				_ = unix.PidfdSendSignal(int(proc.Fd()), signal, nil, 0) // it may have exited
			}
		}
		proc.Close()
	}
	return found
}
