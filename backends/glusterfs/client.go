package glusterfs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// Pods share one FUSE client for each export, at POOL/clients/NAME. Only Open
// starts it: were the provisioner to, it would die with that container.

const (
	// logDir is rotated by the distribution's package.
	logDir = "/var/log/glusterfs"

	// startingPrefix marks where a call's own client is mounted, until the call has opened it.
	startingPrefix = ".starting-"
)

func (backend) ExamineNode(context.Context) []backends.Finding {
	return append(host.NeedTools(backends.Fault, "glusterfs"), host.NeedDevice("/dev/fuse", "fuse")...)
}

func (b backend) clientsDir() string { return filepath.Join(b.Dir, "clients") }

// lockClients also ends any client that a killed call was starting.
func (b backend) lockClients(ctx context.Context) (*os.File, error) {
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
			_ = host.RemoveMountPoint(filepath.Join(b.clientsDir(), name)) // the next call tries again
		}
	}
	return lock, nil
}

func (b backend) logFile(e export) string {
	return filepath.Join(logDir, "stowage-"+b.Pool+"-"+e.name()+".log")
}

// start mounts an export at dir. The caller has the lock on the clients.
func (b backend) start(e export, dir string, serve func(host.Command, func() (bool, error)) error, flags ...string) error {
	if err := errors.Join(host.Disconnect(dir), host.MakeDir(dir), os.MkdirAll(logDir, 0o755)); err != nil {
		return err
	}
	args := append([]string{"--no-daemon", "--volfile-id=" + e.share, "--log-level=WARNING", "--log-file=" + b.logFile(e)}, flags...)
	if e.subdir != "" {
		args = append(args, "--subdir-mount=/"+e.subdir)
	}
	for option := range strings.FieldsFuncSeq(b.Settings["clientOptions"], func(r rune) bool { return r == ',' }) {
		args = append(args, "--"+option)
	}
	for server := range strings.SplitSeq(b.Settings["servers"], ",") {
		args = append(args, "--volfile-server="+server)
	}
	// It mounts before it has reached a server, and unmounts again if it cannot.
	err := serve(host.Command{Name: "glusterfs", Args: append(args, dir)}, func() (bool, error) {
		root, err := openClient(dir)
		if root != nil {
			root.Close()
		}
		return root != nil, err
	})
	if err == nil {
		return nil
	}
	_ = host.RemoveMountPoint(dir)
	if errors.As(err, new(backends.Failure)) {
		return err
	}
	return backends.ErrUnavailable.Errorf("cannot mount the GlusterFS volume %s from %s (%w); check that it is started and admits this node, and see %s", filepath.Join(e.share, e.subdir), b.Settings["servers"], err, b.logFile(e))
}

// openClient returns nil if nothing is mounted at dir, and an error if the
// client does not answer. While the result is open it is the share, whatever
// becomes of the mount, so a missing file is really missing.
func openClient(dir string) (*os.File, error) {
	root, err := os.Open(dir)
	if err != nil {
		return nil, host.IgnoreMissing(err)
	}
	var stat unix.Statfs_t
	if err := unix.Fstatfs(int(root.Fd()), &stat); err != nil || stat.Type != unix.FUSE_SUPER_MAGIC {
		root.Close()
		return nil, err
	}
	return root, nil
}

func through(root *os.File, op func(root string) error) error {
	defer root.Close()
	return op(fmt.Sprintf("/proc/self/fd/%d", root.Fd()))
}

// withClient uses the shared client if there is one that works.
func (b backend) withClient(ctx context.Context, e export, op func(root string) error) error {
	if root, _ := openClient(filepath.Join(b.clientsDir(), e.name())); root != nil {
		return through(root, op)
	}
	return b.withOwnClient(ctx, e, op)
}

// withOwnClient starts a client that is mounted nowhere, and so ends with op,
// or with this process.
func (b backend) withOwnClient(ctx context.Context, e export, op func(root string) error) error {
	root, err := b.startOwnClient(ctx, e)
	if err != nil {
		return err
	}
	return through(root, op)
}

func (b backend) startOwnClient(ctx context.Context, e export) (*os.File, error) {
	lock, err := b.lockClients(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	// Named for the export, since a killed call's client may yet mount here.
	dir := filepath.Join(b.clientsDir(), startingPrefix+e.name())
	serve := func(c host.Command, ready func() (bool, error)) error {
		_, err := c.Serve(ctx, ready)
		return err
	}
	if err := b.start(e, dir, serve, quotaClientFlag); err != nil {
		return nil, err
	}
	root, err := openClient(dir)
	if err = errors.Join(err, host.RemoveMountPoint(dir)); root == nil || err != nil {
		return nil, backends.ErrUnavailable.Errorf("the GlusterFS client ended at once; see %s: %w", b.logFile(e), errors.Join(err, root.Close()))
	}
	return root, nil
}

// startSharedClient also replaces a client that has died.
func (b backend) startSharedClient(ctx context.Context, e export) (dir string, err error) {
	lock, err := b.lockClients(ctx)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	dir = filepath.Join(b.clientsDir(), e.name())
	if root, _ := openClient(dir); root != nil {
		return dir, root.Close()
	}
	return dir, b.start(e, dir, func(c host.Command, ready func() (bool, error)) error { return c.ServeLastingly(ctx, ready) })
}

// leaveSharedClient forgets a volume, and unmounts its client if it was the last.
// The caller has the lock on the clients.
func (b backend) leaveSharedClient(client, key string) error {
	keys, err := b.states.Keys()
	if err != nil {
		return err
	}
	for _, other := range keys {
		if state, _, _ := b.states.Read(other); other != key && state.Name == client {
			return b.states.Remove(key)
		}
	}
	if err := host.RemoveMountPoint(filepath.Join(b.clientsDir(), client)); err != nil {
		return err
	}
	return b.states.Remove(key)
}
