package sharedfs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// Pods share one client for each export, at POOL/clients/NAME on the node. Only Open
// starts it: were the provisioner to, it would end with that container. A call that
// finds none starts a private one, which is mounted nowhere and so ends with the call.

// startingPrefix marks where a private client is mounted, until its call has opened it.
const startingPrefix = ".starting-"

// Client asks a Filesystem for a mount.
type Client struct {
	Export

	// MountPoint is an empty directory.
	MountPoint string

	// Private is set if only this call will use the client.
	Private bool
}

// Serve starts a FUSE program that stays in the foreground, and waits until its mount answers.
func (c Client) Serve(ctx context.Context, program host.Command) error {
	// Such a program may mount before it has reached a server, and unmount again if it cannot.
	ready := func() (bool, error) {
		root, err := openClient(c.MountPoint)
		if root != nil {
			root.Close()
		}
		return root != nil, err
	}
	if !c.Private {
		return program.ServeLastingly(ctx, ready)
	}
	_, err := program.Serve(ctx, ready)
	return err
}

func (b Backend) clientsDir() string { return filepath.Join(b.config.Dir, "clients") }

func (b Backend) clientDir(name string) string { return filepath.Join(b.clientsDir(), name) }

// lockClients also ends any client that a killed call was starting.
func (b Backend) lockClients(ctx context.Context) (*os.File, error) {
	if err := host.MakeDir(b.clientsDir()); err != nil {
		return nil, err
	}
	lock, err := host.LockDir(ctx, b.clientsDir())
	if err != nil {
		return nil, err
	}
	entries, _ := lock.Readdirnames(0)
	for _, name := range entries {
		if strings.HasPrefix(name, startingPrefix) {
			_ = b.unmountClient(ctx, name) // the next call tries again
		}
	}
	return lock, nil
}

// unmountClient does not wait beyond ctx for a kernel client, which takes leave of its server as it ends.
func (b Backend) unmountClient(ctx context.Context, name string) error {
	if b.traits.FUSE {
		return host.RemoveMountPoint(b.clientDir(name))
	}
	return host.Within(ctx, func() error { return host.RemoveMountPoint(b.clientDir(name)) })
}

// openClient returns nil if nothing is mounted at dir, and an error if the
// client does not work. While the result is open it is the share, whatever
// becomes of the mount, so a missing file is really missing.
func openClient(dir string) (*os.File, error) {
	// O_PATH needs no right to read the share's top, which a server that squashes root may not give.
	root, err := os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, host.IgnoreMissing(err)
	}
	isMounted, err := host.IsMountPoint(pathOf(root))
	if isMounted {
		err = os.NewSyscallError("statfs", unix.Fstatfs(int(root.Fd()), new(unix.Statfs_t))) // it asks the server
	}
	if isMounted && err == nil {
		// A Ceph client that has been evicted still answers statfs.
		err = os.NewSyscallError("statx", unix.Statx(int(root.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, new(unix.Statx_t)))
	}
	if err != nil || !isMounted {
		root.Close()
		return nil, err
	}
	return root, nil
}

func pathOf(root *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", root.Fd()) }

// isOutage tells a server that is away, and whose client will work again, from a client that is beyond repair.
func isOutage(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{unix.EHOSTDOWN, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.ECONNREFUSED, unix.ETIMEDOUT, unix.EAGAIN}, errno)
}

// openSharedClient returns nil if there is none, or if it has died or gone stale.
// It fails if the server is away, since a new client would do no better.
func (b Backend) openSharedClient(ctx context.Context, e Export) (*os.File, error) {
	var root *os.File
	err := host.Within(ctx, func() (err error) {
		if root, err = openClient(b.clientDir(e.Name)); b.traits.FUSE || !isOutage(err) {
			return nil
		}
		return err
	})
	if err != nil {
		return nil, backends.ErrUnavailable.Errorf("%s does not answer (%w); check its server, and the network between that and this node", e.Title, err)
	}
	return root, nil
}

// connect opens the top of an export, through the shared client if it may and there is one that works.
func (b Backend) connect(ctx context.Context, e Export, private bool) (*os.File, error) {
	if !private {
		if root, err := b.openSharedClient(ctx, e); root != nil || err != nil {
			return root, err
		}
	}
	if root := b.recent.open(e.Name); root != nil {
		return root, nil
	}
	lock, err := b.lockClients(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	// Named for the export, since a killed call's client may yet mount here.
	dir := b.clientDir(startingPrefix + e.Name)
	if err := b.start(host.Inherit(ctx, lock), Client{Export: e, MountPoint: dir, Private: true}); err != nil {
		return nil, err
	}
	root, err := openClient(dir)
	if err = errors.Join(err, host.RemoveMountPoint(dir)); root == nil || err != nil {
		return nil, backends.ErrUnavailable.Errorf("the client of %s ended at once: %w", e.Title, errors.Join(err, root.Close()))
	}
	b.recent.keep(e.Name, root)
	return root, nil
}

// startSharedClient also replaces one that has died or gone stale. The volume's state names the client already.
func (b Backend) startSharedClient(ctx context.Context, e Export) (dir string, err error) {
	// A server that is away is waited for here, where no lock keeps other volumes from closing.
	root, err := b.openSharedClient(ctx, e)
	if err != nil {
		return "", err
	}
	if root != nil {
		defer root.Close()
	}
	lock, err := b.lockClients(ctx)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	dir = b.clientDir(e.Name)
	if again, err := b.openSharedClient(ctx, e); err != nil {
		return "", err
	} else if again != nil {
		return dir, again.Close()
	}
	return dir, b.start(host.Inherit(ctx, lock), Client{Export: e, MountPoint: dir})
}

// start mounts a client. The caller has the lock on the clients.
func (b Backend) start(ctx context.Context, c Client) error {
	if err := errors.Join(host.Disconnect(c.MountPoint), host.MakeDir(c.MountPoint)); err != nil {
		return err
	}
	err := b.fs.Mount(ctx, c)
	if err == nil {
		// A tool can succeed and do nothing, and the pods would then write to this node's own disk.
		if isMounted, _ := host.IsMountPoint(c.MountPoint); isMounted {
			return nil
		}
		err = errors.New("its client reported success, but nothing is mounted")
	}
	_ = host.RemoveMountPoint(c.MountPoint)
	if errors.As(err, new(backends.Failure)) {
		return err
	}
	return backends.ErrUnavailable.Errorf("cannot mount %s: %w", c.Title, err)
}
