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

// filesystem is more than a device's number, which the kernel soon gives to another.
type filesystem struct {
	major, minor int
	kind, source string
}

func filesystemOf(m *mountinfo.Info) filesystem {
	return filesystem{m.Major, m.Minor, m.FSType, m.Source}
}

// Vacate removes every mount of the filesystems that are mounted at dirs, and of the devices that holders
// have, and ends the containers that have them: with SIGTERM, and after grace with SIGKILL.
// It spares the filesystems on the way to keep. It is only for a node that is shutting down.
func Vacate(ctx context.Context, dirs []string, holders []Holder, keep string, grace time.Duration) error {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return fmt.Errorf("reading the mount table: %w", err)
	}
	leaving := map[filesystem]bool{}
	for _, m := range mounts {
		if slices.Contains(dirs, m.Mountpoint) {
			leaving[filesystemOf(m)] = true
		}
	}
	for _, m := range mounts {
		if Contains(m.Mountpoint, keep) {
			delete(leaving, filesystemOf(m))
		}
	}
	var devices deviceNodes
	for _, h := range holders {
		nodes, _ := h.nodes() // the release reports a holder that cannot be opened
		devices = append(devices, nodes...)
	}
	// They clear themselves once nothing has them open. The kubelet, which would detach its own, has stopped.
	for _, path := range devices.loopsOnTop(mounts) {
		if loop, _, err := OpenLoop(path); err == nil {
			_ = loop.SetAutoclear(true) // the release reports one that stays
			loop.Close()
		}
	}
	isLeaving := func(m *mountinfo.Info) bool { return leaving[filesystemOf(m)] || devices.isBoundBy(m) }

	// This comes first because it also takes them from the node's services, which
	// have copies of its mounts. Whoever has one afterwards was given it.
	brief, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	for _, m := range slices.Backward(mounts) {
		if isLeaving(m) && Poll(brief, func() (bool, error) { return Unmount(m.Mountpoint) == nil, nil }) != nil {
			if err := Disconnect(m.Mountpoint); err != nil {
				return err
			}
		}
	}

	signalUsers(isLeaving, devices, unix.SIGTERM, unix.SIGCONT)
	brief, cancel = context.WithTimeout(ctx, grace)
	defer cancel()
	if Poll(brief, func() (bool, error) { return !signalUsers(isLeaving, devices), nil }) == nil {
		return nil
	}
	if err := Poll(ctx, func() (bool, error) { return !signalUsers(isLeaving, devices, unix.SIGKILL), nil }); err != nil {
		return errors.Join(errors.New("a container that has a volume cannot be killed"), err)
	}
	return nil
}

// signalUsers reports whether a process in another mount namespace has a matching mount, or shares its mounts with one that has a device open.
func signalUsers(matches func(*mountinfo.Info) bool, devices deviceNodes, signals ...unix.Signal) (found bool) {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	holds := map[string]bool{}
	for _, dir := range processes {
		if len(devices) > 0 && devices.isOpenIn(dir) {
			holds[viewOf(filepath.Base(dir))] = true
		}
	}
	holds[viewOf("self")], holds[""] = false, false
	for _, dir := range processes {
		proc, err := os.Open(dir) // signals go by descriptor, since a pid may be reused
		if err != nil {
			continue
		}
		view := viewOf(filepath.Base(dir))
		if _, known := holds[view]; !known && view != "" {
			if mounts, err := readMounts(dir + "/mountinfo"); err == nil {
				holds[view] = slices.ContainsFunc(mounts, matches)
			}
		}
		if holds[view] {
			found = true
			for _, signal := range signals {
				_ = unix.PidfdSendSignal(int(proc.Fd()), signal, nil, 0) // it may have exited
			}
		}
		proc.Close()
	}
	return found
}
