//go:build e2e

package sharedfs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/internal/shares"
)

var nfsGuest = guest.Options{Modules: []string{"nfsd", "nfsv3", "nfsv4", "veth"}}

// secondNetwork gives the second node a network namespace, and so an NFS client that shares nothing with the first's.
const secondNetwork = `ip netns add second; ip link add first type veth peer name eth0 netns second
	ip address add 192.0.2.1/24 dev first; ip link set first up
	ip -n second address add 192.0.2.2/24 dev eth0; ip -n second link set eth0 up`

func nfsPool(server, path, options string) string {
	return fmt.Sprintf("backend: nfs\nsettings: {server: %q, path: %q, mountOptions: [%s]}\n", server, path, options)
}

// startNFS is for a test that is inside the guest. Its subject has the newest version, and root squashed.
func startNFS(t *testing.T) (servers.KernelNFS, shares.Subject) {
	server := servers.StartKernelNFS(t)
	server.MakePath(t, "kube")
	harness.Run(t, "sh", "-ec", secondNetwork)
	return server, shares.Subject{
		Pool: nfsPool("192.0.2.1", "/kube", ""), Server: server, KeepsWrites: true,
		SecondWrapper: []string{"/usr/bin/nsenter", "--net=/run/netns/second"},
	}
}

func TestNFS(t *testing.T) {
	t.Parallel()
	if !guest.Inside() {
		guest.Rerun(t, nfsGuest)
		return
	}
	server, subject := startNFS(t)
	t.Run("root-squash", func(t *testing.T) { testRootSquash(t, server) })
	t.Run("stale", func(t *testing.T) { testStaleHandles(t, server) })
	t.Run("existing", func(t *testing.T) { testExistingNFS(t, server) })
	shares.Run(t, subject)
}

func testRootSquash(t *testing.T, server servers.KernelNFS) {
	require.NoError(t, os.Mkdir(filepath.Join(server.Dir, "roots"), 0o755))
	locked := shares.NewDriver(t, nfsPool("127.0.0.1", "/roots", ""))
	require.Contains(t, locked.Fails("Denied", "provision", harness.Named("data", "size", "16Mi")), "root acts as")

	d := shares.NewDriver(t, nfsPool("::1", "/kube", "nconnect=2"))
	dir := d.Mount("m", harness.Named("data", "size", "16Mi", "kubernetes.io/mounterArgs.FsGroup", "2000"))
	require.Contains(t, harness.Run(t, "findmnt", "-no", "OPTIONS", dir), "proto=tcp6,nconnect=2")
	bystander := server.MakePath(t, "bystander")
	harness.Run(t, "setpriv", "--reuid=1000", "--regid=1000", "--clear-groups", "sh", "-ec",
		`cd "$0"; umask 077; mkdir -p db/base; echo secret >db/base/file; ln -s "$1" db/link; chmod 500 db/base`, dir, bystander)
	_, err := harness.Try(exec.Command("ls", dir+"/db"))
	require.ErrorContains(t, err, "Permission denied", "root must be squashed, or this shows nothing")
	shares.Remove(d, "data", dir)
	require.Empty(t, harness.Run(t, "ls", "-A", filepath.Join(server.Dir, "kube", d.Pool, "volumes")))
	require.Equal(t, "755", harness.Run(t, "stat", "-c%a", bystander))
}

// testStaleHandles gives every file a new handle, as a restore on the server does.
func testStaleHandles(t *testing.T, server servers.KernelNFS) {
	path := server.MakePath(t, "restored")
	d := shares.NewDriver(t, nfsPool("127.0.0.1", "/restored", "actimeo=1"))
	old := d.Mount("old", harness.Named("data", "size", "16Mi"))
	d.Write(old, "precious")
	harness.Run(t, "sh", "-ec", `cp -a "$0" "$0.new"; rm -r "$0"; mv "$0.new" "$0"`, path)
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("sh", "-c", `ls "$0" 2>&1 | grep 'Stale file handle'`, old))
		return err
	})
	require.Contains(t, d.Doctor(), "fault mounts")

	require.Equal(t, "precious", d.Read(d.Mount("new", harness.Named("data"))))
	shares.Remove(d, "data", old, d.Path("new"))
}

// testExistingNFS uses version 3, and an export whose parent this node may not mount.
func testExistingNFS(t *testing.T, server servers.KernelNFS) {
	d := shares.NewDriver(t, "backend: nfs\nsettings: {server: localhost, mountOptions: [nfsvers=3, nolock]}\n")
	photos := d.Path("old photos")
	d.WriteFile("old photos/file", "precious")
	harness.Run(t, "exportfs", "-i", "-o", "ro,fsid=7,no_subtree_check", "*:"+photos)
	existing := func(path string) string { return harness.Named("photos", "existing", path) }

	dir := d.Mount("m", existing(photos))
	require.Equal(t, "precious", d.Read(dir))
	require.Contains(t, harness.Run(t, "findmnt", "-no", "OPTIONS", dir), "vers=3")
	d.Unmount(dir)
	shares.Settle(d)
	d.Fails("NotFound", "mount", dir, existing(server.Dir+"/absent"))
	require.Contains(t, d.Fails("Denied", "mount", dir, existing(d.Dir)), "exports")
	require.Contains(t, d.Fails("Invalid", "provision", harness.Named("data", "size", "16Mi")), "no setting path")
}
