//go:build e2e && soak

package sharedfs

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/kills"
	"stowage/tests/internal/servers"
	"stowage/tests/internal/shares"
	"stowage/tests/sandbox"
)

func TestNFSThoroughly(t *testing.T) {
	t.Parallel()
	if !guest.Inside() {
		guest.Rerun(t, nfsGuest)
		return
	}
	server, subject := startNFS(t)
	subject.Pool = trustedPool(t, server) // some of the calls import an archive
	subject.Kills = kills.Subject{Sample: 2, Tools: []string{"mount.nfs"}, RequireTidy: func(d harness.Driver) {
		volumes := filepath.Join(server.Dir, "trusted", d.Pool, "volumes")
		require.Equal(d.T, backends.Key(d.Pool, "data"), harness.Run(d.T, "ls", "-A", volumes))
	}}
	shares.RunThorough(t, subject)
}

// Version 3 has its locks from the node's own rpc.statd, so the second node stays in the
// first's network. It gets a client of its own by naming the server by another address.
func TestNFSVersion3(t *testing.T) {
	t.Parallel()
	if !guest.Inside() {
		guest.Rerun(t, nfsGuest)
		return
	}
	server, subject := startNFS(t)
	path := server.Dir + "/kube"
	subject.Pool, subject.SecondPool, subject.SecondWrapper = nfsPool("127.0.0.1", path, "vers=3"), nfsPool("192.0.2.1", path, "vers=3"), nil
	shares.Run(t, subject)
}

func TestNFSOnGanesha(t *testing.T) {
	t.Parallel()
	if !guest.Inside() {
		servers.StartGanesha(t)
		guest.Rerun(t, nfsGuest)
		return
	}
	// Mounts with different versions do not share a client.
	shares.Run(t, shares.Subject{Pool: nfsPool(harness.HostIP, "/kube", "vers=4.1"), SecondPool: nfsPool(harness.HostIP, "/kube", "vers=4.0")})
}

func TestNFSWithOtherFeatures(t *testing.T) {
	t.Parallel()
	if !guest.Inside() {
		guest.Rerun(t, nfsGuest)
		return
	}
	server, subject := startNFS(t)
	t.Run("archives", func(t *testing.T) { testNFSArchives(t, trustedPool(t, server)) })
	t.Run("shutdown", func(t *testing.T) { testNFSShutdown(t, subject.Pool) })
}

// trustedPool is on an export that does not squash root, as an import needs.
func trustedPool(t *testing.T, server servers.KernelNFS) string {
	path := server.MakePath(t, "trusted")
	harness.Run(t, "mount", "-t", "tmpfs", "tmpfs", path)
	harness.Run(t, "exportfs", "-i", "-o", "rw,fsid=1,no_root_squash,no_subtree_check", "*:"+path)
	return nfsPool("192.0.2.1", "/trusted", "")
}

// Version 4 shows an ACL on every file, which would keep a volume from moving to any other filesystem.
func testNFSArchives(t *testing.T, pool string) {
	d := shares.NewDriver(t, pool)
	dir := d.Mount("m", harness.Named("data", "size", "16Mi"))
	d.Write(dir, "precious")
	harness.Run(t, "chown", "1000:1000", dir+"/file")
	size, err := unix.Getxattr(dir+"/file", "system.nfs4_acl", nil)
	require.NoError(t, err)
	require.Positive(t, size)
	d.Text("export", "data", "data.tar")
	require.NotContains(t, harness.Run(t, "cat", d.Path("data.tar")), "nfs4_acl")
	shares.Remove(d, "data", dir)

	d.Text("import", "data", "data.tar", "--size", "16Mi")
	require.Equal(t, "precious", d.Read(d.Mount("m", harness.Named("data"))))
	require.Equal(t, "1000", harness.Run(t, "stat", "-c%u", dir+"/file"))
	shares.Remove(d, "data", dir)
}

// testNFSShutdown takes the step with which a node that is shutting down frees its volumes.
func testNFSShutdown(t *testing.T, pool string) {
	d := shares.NewDriver(t, pool)
	dir := d.Mount("m", harness.Named("data", "size", "16Mi"))
	harness.Run(t, "mkdir", dir+"/logs")
	harness.Run(t, "mount", "--bind", "--mkdir", dir+"/logs", d.Path("subpath"))
	require.NoError(t, host.ForceUnmount(t.Context(), []string{dir}, nil, d.PoolPath(), time.Minute))
	require.Equal(t, sandbox.Mounts(t, d.PoolPath("clients")), sandbox.Mounts(t, d.Dir), "only the client stays, to write out its cache")
	shares.Remove(d, "data", dir)
}
