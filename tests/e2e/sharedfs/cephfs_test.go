//go:build e2e

package sharedfs

import (
	"encoding/base64"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/internal/shares"
	"stowage/tests/internal/trees"
	"stowage/tests/sandbox"
)

// cephCases are those that ceph-fuse and the kernel's client both pass.
type cephCases struct {
	server  shares.Evicter
	mounter string

	// keyrings is a directory with one for each of the users that prepareCeph makes.
	keyrings string
}

// prepareCeph makes the directories and the users of the cases, once.
func prepareCeph(t *testing.T, mounter string) (*servers.CephFS, cephCases) {
	ceph := servers.GetCephFS(t)
	if _, err := os.Stat(ceph.Keyring("tenant")); err != nil {
		ceph.Files(t, "mkdir -p tenant old/app; printf 'old data' >old/app/file")
		ceph.AddUser(t, "tenant", "/tenant", "rwps")
		ceph.AddUser(t, "plain", "/old/app", "rw")
		ceph.AddUser(t, "quotas", "/tenant", "rwp")
	}
	return ceph, cephCases{server: ceph, mounter: mounter, keyrings: filepath.Dir(ceph.Keyring("tenant"))}
}

func (c cephCases) keyring(user string) string { return filepath.Join(c.keyrings, user+".keyring") }

func (c cephCases) key(t *testing.T, user string) string {
	return harness.Run(t, "sed", "-n", "s/.*key = //p", c.keyring(user))
}

func (c cephCases) poolWithoutKey(user, settings string) string {
	return fmt.Sprintf("backend: cephfs\nsettings: {monitors: [%s], mounter: %s, user: %s, %s}\n", harness.HostIP, c.mounter, user, settings)
}

func (c cephCases) poolOf(user, settings string) string {
	return c.poolWithoutKey(user, "keyFile: "+c.keyring(user)+", "+settings)
}

// pool has a user who is restricted to the pool's path.
func (c cephCases) pool() string { return c.poolOf("tenant", "path: /tenant") }

func (c cephCases) subject() shares.Subject {
	return shares.Subject{Pool: c.pool(), Server: c.server, EnforcesSize: true}
}

// inPool runs a script in a pool's directory of the filesystem.
func (c cephCases) inPool(d harness.Driver, script string) string {
	admin := shares.NewDriver(d.T, c.poolOf("tenant", ""))
	dir := admin.Mount("m", harness.Named("tenant.pv", "existing", "/tenant/"+d.Pool))
	defer shares.Settle(admin)
	defer admin.Unmount(dir)
	return harness.Run(d.T, "env", "-C", dir, "sh", "-ec", script)
}

func TestCephFSThroughFUSE(t *testing.T) {
	_, c := prepareCeph(t, "fuse")
	shares.Run(t, c.subject())
	t.Run("quota", c.quota)
	t.Run("snapshots", c.snapshots)
	t.Run("existing", c.existing)
	t.Run("eviction", c.eviction)
}

func (c cephCases) quota(t *testing.T) {
	d := shares.NewDriver(t, c.pool())
	data := harness.Named("data")
	dir := d.Mount("m", harness.Named("data", "size", "7Mi"))
	size := func(want string) func() error {
		return func() error {
			if got := harness.Run(t, "sh", "-c", `echo $(($(stat -fc '%b * %S' "$0") >> 20))`, dir); got != want {
				return fmt.Errorf("statfs shows %s MiB", got)
			}
			return nil
		}
	}
	require.NoError(t, size("8")())
	require.ErrorIs(t, unix.Mkdir(dir+"/.snap/own", 0o700), unix.EPERM, "a pod's own snapshot would keep the volume from being deleted")

	require.NoError(t, unix.Setxattr(dir, "ceph.quota.max_bytes", []byte("0"), 0))
	written := 0
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("dd", "if=/dev/zero", "of="+dir+"/big", "bs=1M", "count=1", "oflag=append", "conv=notrunc,fsync"))
		if err == nil {
			written++
			return fmt.Errorf("%d MiB have been written", written)
		}
		require.ErrorContains(t, err, "quota exceeded")
		return nil
	})
	t.Logf("root, having removed the quota that it can reach, wrote %d MiB", written)

	d.OK("expandfs", data, "", dir, "256Mi", "8Mi")
	harness.Await(t, size("256"))
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("dd", "if=/dev/zero", "of="+dir+"/more", "bs=1M", "count=1", "conv=fsync"))
		return err
	})
	shares.Remove(d, "data", dir)
}

func (c cephCases) snapshots(t *testing.T) {
	d := shares.NewDriver(t, c.pool())
	source := d.Mount("source", harness.Named("source", "size", "64Mi"))
	trees.Grow(t, source, harness.RandomSeed(), 24)
	tree := trees.Describe(t, source)
	d.Text("snapshot", "create", "source", "monday")
	d.Write(source, "later")
	shares.Remove(d, "source", source)
	require.Regexp(t, `^subvolumes/source-\S+/.snap/snapshot-monday-\w+$`, c.inPool(d, "echo subvolumes/*/*/.snap/*; find subvolumes ! -type d"),
		"the snapshot is Ceph's own, and its volume's files are gone")

	d.OK("provision", harness.Named("source", "fromSnapshot", "monday"))
	d.Text("snapshot", "rm", "monday")
	tree.RequireSame(t, d.Mount("source", harness.Named("source")), nil)
	shares.Remove(d, "source", source)
	require.Empty(t, c.inPool(d, "find subvolumes volumes -mindepth 1"))
}

// existing is as adopt leaves a PV: its user has no right to any other directory, and its key comes with each mount.
func (c cephCases) existing(t *testing.T) {
	d := shares.NewDriver(t, c.poolWithoutKey("plain", ""))
	pv := func(name, path, key string) string {
		return harness.FromPod("shop", name, "existing", path, "kubernetes.io/secret/key", base64.StdEncoding.EncodeToString([]byte(key+"\n")))
	}
	key := c.key(t, "plain")
	dir := d.Mount("m", pv("old.pv", "/old/app", key))
	require.Equal(t, "old data", d.Read(dir))
	require.Equal(t, []string{"warning installation"}, d.Doctor())

	said := d.Call("mount", d.Path("wrong"), pv("wrong.pv", "/old/app", c.key(t, "tenant")))
	require.Contains(t, said.Message, "refuse", "a wrong key does not join the client that is there")
	said.Output += d.Fails("Denied", "mount", d.Path("parent"), pv("parent.pv", "/old", key))
	said.Output += d.Fails("NotFound", "mount", d.Path("missing"), pv("missing.pv", "/old/app/missing", key))
	said.Output += harness.Run(t, "sh", "-c", `cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ /proc/self/mountinfo /var/log/ceph/* "$0"/stowage.log "$0"/open/*/state.json; true`, d.PoolPath())
	require.Contains(t, said.Output, "/old/app")
	require.NotContains(t, said.Output, key)
	require.NotContains(t, said.Output, c.key(t, "tenant"))
	d.Unmount(dir)
	shares.Settle(d)
}

func (c cephCases) eviction(t *testing.T) {
	d := shares.NewDriver(t, c.pool())
	old, other := d.Mount("old", harness.Named("data", "size", "16Mi")), d.Mount("other", harness.Named("other", "size", "16Mi"))
	d.Write(old, "synced")
	harness.Run(t, "sync", old+"/file")
	c.server.Evict(t, "/tenant/"+d.Pool+"/"+c.inPool(d, "echo subvolumes/"+backends.Key(d.Pool, "data")+".*"))
	harness.Await(t, func() error {
		if _, err := harness.Try(exec.Command("touch", old+"/probe")); err == nil {
			return fmt.Errorf("%s still works", old)
		}
		return nil
	})

	d.Write(other, "another volume has another client")
	fresh := d.Mount("fresh", harness.Named("data"))
	require.Equal(t, "synced", d.Read(fresh))
	d.Unmount(old)
	d.Write(fresh, "written")
	shares.Remove(d, "data", fresh)
	shares.Remove(d, "other", other)
}

func TestCephFSSettingsThatCouldMisleadAClientAreRefused(t *testing.T) {
	for settings, cause := range map[string]string{
		"mountOptions: [recover_session=clean]":         "ms_mode",
		"mountOptions: ['ms_mode=crc,name=admin']":      "letters",
		"mountOptions: [ms_mode=secure], mounter: fuse": "only for the mounter kernel",
		"path: /a/../b":                 "'..'",
		"path: /home/$host":             "'$'",
		"fsName: --client-mountpoint=/": "letters",
	} {
		d := shares.NewDriver(t, "backend: cephfs\nsettings: {monitors: ["+harness.HostIP+"], "+settings+"}")
		require.Contains(t, d.Fails("Invalid", "provision", harness.Named("data", "size", "16Mi")), cause)
		require.Empty(t, sandbox.Mounts(t, d.Dir))
	}
}
