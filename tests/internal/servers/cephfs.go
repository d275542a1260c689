package servers

import (
	"fmt"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// CephFS is GetCeph's cluster with one metadata server, and the filesystem "files". It has no ceph-mgr.
type CephFS struct {
	*Ceph
	MDS *harness.Daemon
}

var cephFS once[CephFS]

// GetCephFS returns the filesystem, which the first call makes. The user "files" has all rights in it.
func GetCephFS(t testing.TB) *CephFS {
	t.Helper()
	sandbox.Need(t, "ceph-mds", "ceph-fuse")
	cluster := GetCeph(t)
	return cephFS.get(t, func(t testing.TB) *CephFS {
		c := &CephFS{Ceph: cluster}
		// A lone OSD that is paused for longer than its read lease, 16 seconds by default, never serves again.
		c.Admin(t, `ceph daemon ./ceph-osd.0.asok config set osd_pool_default_read_lease_ratio 100
			ceph <<-END
			osd pool create files.meta 1
			osd pool create files.data 1
			fs new files files.meta files.data
			END
			ceph auth get-or-create mds.a mon 'allow profile mds' osd 'allow *' mds allow >mds.keyring`)
		c.MDS = (&harness.Daemon{
			Argv: []string{"ceph-mds", "--foreground", "--conf", filepath.Join(c.dir, "ceph.conf"), "--id", "a", "--keyring", filepath.Join(c.dir, "mds.keyring")},
			Log:  harness.LogFile("ceph-mds"),
		}).Start(t)
		c.AddUser(t, "files", "/", "rwps")
		c.awaitActive(t)
		return c
	})
}

func (c *CephFS) awaitActive(t testing.TB) {
	t.Helper()
	c.Admin(t, `until ceph daemon ./ceph-mds.a.asok status 2>&1 | grep -q '"state": "up:active"'; do sleep 1; done`)
}

// AddUser makes a user with rights, such as rw, to one directory. It returns the user's key.
func (c *CephFS) AddUser(t testing.TB, user, path, rights string) string {
	t.Helper()
	return c.Admin(t, fmt.Sprintf("ceph fs authorize files client.%[1]s '%s' %s | tee %[1]s.keyring | sed -n 's/.*key = //p'", user, path, rights))
}

// Keyring returns the file that has the key of a user from AddUser.
func (c *CephFS) Keyring(user string) string { return filepath.Join(c.dir, user+".keyring") }

// Pool returns a pool.yaml without its name, for a user from AddUser. settings has further ones, in flow style.
func (c *CephFS) Pool(user, settings string) string {
	return fmt.Sprintf("backend: cephfs\nsettings: {monitors: [%s], user: %s, keyFile: %s, %s}\n", harness.HostIP, user, c.Keyring(user), settings)
}

// Files runs a shell script in the filesystem's root, through a client of its own, and returns its output.
func (c *CephFS) Files(t testing.TB, script string) string {
	t.Helper()
	dir := sandbox.Dir(t)
	c.Admin(t, "ceph-fuse --admin-socket= --client-die-on-failed-dentry-invalidate=false "+dir+" >/dev/null 2>&1")
	defer harness.Run(t, "umount", "--lazy", dir)
	return harness.Run(t, "env", "-C", dir, "sh", "-ec", script)
}

// Evict cuts off and blocklists every client that has mounted the directory.
func (c *CephFS) Evict(t testing.TB, path string) {
	t.Helper()
	c.Admin(t, "ceph tell mds.a client evict client_metadata.root="+path)
}

// Stop kills the metadata server and the monitor.
func (c *CephFS) Stop(t testing.TB) {
	c.MDS.Kill(t)
	c.Monitor.Kill(t)
}

// Start undoes Stop, and returns once the metadata server has recovered.
func (c *CephFS) Start(t testing.TB) {
	c.Monitor.Start(t)
	c.MDS.Start(t)
	c.awaitActive(t)
}

// Pause stops every daemon, with its connections open.
func (c *CephFS) Pause(t testing.TB) { c.signal(t, unix.SIGSTOP) }

// Resume undoes Pause.
func (c *CephFS) Resume(t testing.TB) { c.signal(t, unix.SIGCONT) }

func (c *CephFS) signal(t testing.TB, signal unix.Signal) {
	for _, daemon := range []*harness.Daemon{c.Monitor, c.MDS, c.OSD} {
		daemon.Signal(t, signal)
	}
}
