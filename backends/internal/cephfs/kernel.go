package cephfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/cephconn"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

func needKernelClient() []backends.Finding { return host.NeedModule(backends.Fault, "ceph") }

// mountKernel calls mount(2) itself, so the node needs none of Ceph's programs. The
// key is in no process's arguments, and the kernel shows it in the mount table as <hidden>.
func (f filesystem) mountKernel(ctx context.Context, c sharedfs.Client, login cephconn.Login) error {
	monitors, err := resolveMonitors(ctx, login.Monitors, strings.Contains(f.Settings["mountOptions"], "ms_mode="))
	if err != nil {
		return err
	}
	options := "name=" + login.User + ",secret=" + string(login.Key) + ",mount_timeout=" + connectSeconds
	if fsName := f.Settings["fsName"]; fsName != "" {
		options += ",mds_namespace=" + fsName
	}
	if more := f.Settings["mountOptions"]; more != "" {
		options += "," + more
	}
	err = sharedfs.MountInKernel(ctx, monitors+":"+c.Subdir, c.MountPoint, "ceph", options)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENODEV):
		return backends.ErrUnavailable.Errorf("this kernel has no CephFS client; load it with `modprobe ceph`, or set mounter to fuse")
	case errors.Is(err, unix.EINVAL):
		return backends.ErrInvalid.Errorf("the kernel refuses the pool's mountOptions or monitors; dmesg says which: %w", err)
	case errors.Is(err, unix.EACCES), errors.Is(err, unix.EPERM):
		return f.errDenied(c, err)
	case errors.Is(err, unix.ENOENT):
		return f.errMissing(c)
	}
	// The kernel also says "no route to host" when it has had no map of the metadata servers, whatever the reason.
	return f.errSilent(fmt.Errorf("%w; dmesg says more, since a refused key, a wrong fsName, or msgr2 without ms_mode in mountOptions, can look the same", err))
}

// resolveMonitors returns the monitors as the kernel takes them: addresses
// with ports. It leaves out a name that does not resolve, unless none does.
func resolveMonitors(ctx context.Context, list string, usesMsgr2 bool) (string, error) {
	defaultPort := "6789"
	if usesMsgr2 {
		defaultPort = "3300"
	}
	var addresses []string
	var failure error
	for monitor := range strings.SplitSeq(list, ",") {
		hostname, port, err := net.SplitHostPort(monitor)
		if err != nil {
			hostname, port = strings.Trim(monitor, "[]"), defaultPort
		}
		found, err := sharedfs.Resolve(ctx, hostname)
		failure = cmp.Or(failure, err)
		for _, address := range found {
			addresses = append(addresses, net.JoinHostPort(address, port))
		}
	}
	if len(addresses) == 0 {
		return "", backends.ErrUnavailable.Errorf("none of the monitors %s has an address: %w", list, failure)
	}
	const maxMonitors = 31 // CEPH_MAX_MON in the kernel
	return strings.Join(addresses[:min(len(addresses), maxMonitors)], ","), nil
}
