package cephfs

import (
	"context"
	"errors"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stowage/backends"
	"stowage/backends/internal/cephconn"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

const (
	fuseTool = "ceph-fuse"

	// logDir is rotated by the package ceph-common.
	logDir = "/var/log/ceph"

	// exitWait is how long a pod's stop waits for ceph-fuse to deliver its writes.
	exitWait = 10 * time.Second
)

func (f filesystem) logFile() string { return filepath.Join(logDir, "stowage-"+f.Pool+".log") }

func (f filesystem) mountFUSE(ctx context.Context, c sharedfs.Client, login cephconn.Login) error {
	logFile := os.DevNull
	if !c.Private && os.MkdirAll(logDir, 0o770) == nil { // a pod does not go without its data for want of a log
		logFile = f.logFile()
	}
	args := []string{
		"-f", "--log-file=" + logFile, "--admin-socket=", "--client-mount-timeout=" + connectSeconds, "--client-mountpoint=" + c.Subdir,
		// The kernel's client enforces ACLs, so this one must too.
		"--client-acl-type=posix_acl",
		// To trim the kernel's cache, ceph-fuse remounts its mount point. By default it ends if that
		// fails, as it does once the mount has been detached, though a container may still be using it.
		"--client-die-on-failed-dentry-invalidate=false",
	}
	if c.Private {
		// Before a snapshot, ceph-fuse would open its mount point, which a private client no longer has.
		args = append(args, "--fuse-syncfs-on-mksnap=false")
	}
	if fsName := f.Settings["fsName"]; fsName != "" {
		args = append(args, "--client-fs="+fsName)
	}
	switch err := c.Serve(ctx, login.Command(fuseTool, append(args, c.MountPoint)...)); {
	case cephconn.Says(err, "fuse failed to start"):
		return backends.ErrUnavailable.Errorf("%w; check that this node has /dev/fuse", err)
	case cephconn.IsDenied(err):
		return f.errDenied(c, err)
	case cephconn.Says(err, "ceph mount failed with (2)"):
		return f.errMissing(c)
	case errors.Is(err, context.DeadlineExceeded), cephconn.Says(err, "timed out", "failed to fetch mon config", "no MDS server is up"):
		return f.errSilent(err)
	default:
		return err
	}
}

// Once it is unmounted, ceph-fuse delivers the writes that it has cached, and then
// exits. While Ceph is down it waits for as long as that takes. So it is never killed.

// lingeringClients returns the names of the pool's clients that have been unmounted, but are still running.
func (f filesystem) lingeringClients() (names []string) {
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, process := range processes {
		args := host.Arguments(process)
		i := slices.IndexFunc(args, func(arg string) bool { return host.Contains(f.Dir, arg) })
		// A call's private client has a mount point that starts with a dot, and holds none of a pod's writes.
		if filepath.Base(args[0]) != fuseTool || i < 0 || strings.HasPrefix(filepath.Base(args[i]), ".") {
			continue
		}
		if isMounted, err := host.IsMountPoint(args[i]); err == nil && !isMounted {
			names = append(names, filepath.Base(args[i]))
		}
	}
	return names
}

// awaitExit gives a client that Close has unmounted the time to deliver its writes, and logs it if that is not enough.
func (f filesystem) awaitExit(ctx context.Context, client string) {
	ctx, cancel := context.WithTimeout(ctx, exitWait)
	defer cancel()
	if host.Poll(ctx, func() (bool, error) { return !slices.Contains(f.lingeringClients(), client), nil }) != nil {
		log.Printf("the ceph-fuse of %s is left running, since it may have writes that Ceph has yet to take", client)
	}
}

func (f filesystem) examineFUSE() []backends.Finding {
	findings := append(host.NeedTools(backends.Fault, fuseTool), host.NeedDevice("/dev/fuse", "fuse")...)
	for _, client := range f.lingeringClients() {
		findings = append(findings, backends.Finding{
			Check: "cached-writes", Subject: client, Severity: backends.Warning,
			Problem: "its pods have stopped, but its ceph-fuse is still running, so it may have writes that are only in this node's memory",
			Remedy:  "bring Ceph back, or stop the container that still has the volume, before this node restarts; it then ends by itself, and logs any failure in " + f.logFile(),
		})
	}
	return findings
}
