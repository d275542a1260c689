package sharedfs

import (
	"cmp"
	"context"
	"runtime"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
)

// MountInKernel mounts a share with the kernel's client, and waits for that until ctx ends.
//
// It blocks signals in its thread. Any signal, even one of Go's own, would end the kernel's wait for the server, and
// the mount would fail though nothing is wrong.
func MountInKernel(ctx context.Context, source, dir, fsType, options string) error {
	return host.Within(ctx, func() error {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		var all, before unix.Sigset_t
		for i := range all.Val {
			all.Val[i] = ^all.Val[i]
		}
		if err := unix.PthreadSigmask(unix.SIG_BLOCK, &all, &before); err != nil {
			return err
		}
		err := unix.Mount(source, dir, fsType, unix.MS_NODEV|unix.MS_NOSUID, options)
		return cmp.Or(err, unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil))
	})
}
