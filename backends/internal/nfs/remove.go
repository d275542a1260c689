package nfs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

// RemoveDebris allows for root_squash, under which root cannot empty a directory that a pod's
// user has made. It then has each directory's owner open it to all. Nobody gains by that: the
// directory above them stays private, and their volume has been deleted.
func (filesystem) RemoveDebris(ctx context.Context, _ sharedfs.Store, dir string) error {
	if err := catalog.RemoveTree(ctx, dir); !errors.Is(err, fs.ErrPermission) {
		return err
	}
	top, err := host.OpenNoFollow(dir, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer top.Close()
	openErr := openSubdirectories(ctx, int(top.Fd()))
	if err = catalog.RemoveTree(ctx, dir); errors.Is(err, fs.ErrPermission) {
		return backends.ErrDenied.Errorf("the volume is deleted, but the server does not let this node remove all its files; remove volumes/.%s from the pool's directory there: %w",
			catalog.KeyOf(dir), errors.Join(err, openErr))
	}
	return err
}

// openSubdirectories gives the mode 0777 to all that it can below a directory, and returns its first failure.
func openSubdirectories(ctx context.Context, dir int) (first error) {
	entries, first := os.ReadDir(pathOf(dir))
	for _, entry := range entries {
		if !entry.IsDir() || ctx.Err() != nil {
			continue
		}
		if err := openTree(ctx, dir, entry.Name()); first == nil {
			first = err
		}
	}
	return first
}

func openTree(ctx context.Context, parent int, name string) error {
	dir, err := unix.Openat2(parent, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV})
	if err != nil {
		return os.NewSyscallError("openat2", err)
	}
	defer unix.Close(dir)
	var stat unix.Stat_t
	if err = unix.Fstat(dir, &stat); err == nil {
		err = host.AsUser(int(stat.Uid), func() error { return unix.Chmod(pathOf(dir), 0o777) })
	}
	if err != nil {
		return fmt.Errorf("changing the mode of %s as its owner, user %d: %w", backends.Quote(name), stat.Uid, err)
	}
	return openSubdirectories(ctx, dir)
}

func pathOf(fd int) string { return fmt.Sprint("/proc/self/fd/", fd) }
