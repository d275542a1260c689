//go:build e2e && soak

package sharedfs

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/kills"
	"stowage/tests/internal/servers"
	"stowage/tests/internal/shares"
)

func TestCephFSThoroughlyThroughFUSE(t *testing.T) {
	ceph, c := prepareCeph(t, "fuse")
	t.Run("refusals", c.refusals)
	t.Run("cached-writes", c.cachedWritesOfFUSE)
	s := c.subject()
	s.Kills = kills.Subject{Has: []kills.Ability{kills.Copies}, Tools: []string{"ceph-fuse"}, Sample: 4, RequireTidy: func(d harness.Driver) {
		left := ceph.Files(d.T, "cd tenant/"+d.Pool+"; find volumes subvolumes subvolumes/*/*/.snap -mindepth 1 -maxdepth 1")
		require.Len(d.T, strings.Fields(left), 2, "only the volume data and its subvolume are left")
	}}
	shares.RunThorough(t, s)
}

func (c cephCases) cachedWritesOfFUSE(t *testing.T) {
	d := shares.NewDriver(t, c.pool())
	dir := d.Mount("m", harness.Named("data", "size", "16Mi"))
	d.Write(dir, "before")
	harness.Run(t, "sync", dir+"/file")

	// With the OSD stopped and the metadata server running, a write and a close succeed in the client's cache.
	osd := servers.GetCephFS(t).OSD
	file, err := os.OpenFile(dir+"/file", os.O_WRONLY, 0)
	require.NoError(t, err)
	osd.Signal(t, unix.SIGSTOP)
	defer osd.Signal(t, unix.SIGCONT)
	_, err = file.WriteString("cached")
	require.NoError(t, err)
	require.NoError(t, file.Close())

	d.Unmount(dir)
	require.Contains(t, harness.Run(t, "cat", d.PoolPath("stowage.log")), "writes that Ceph has yet to take")
	output, _ := d.With("STOWAGE_POOL=" + d.WriteFile("brief.yaml", "name: "+d.Pool+"\ntimeout: 4s\n"+c.pool())).Command("doctor").CombinedOutput()
	require.Contains(t, string(output), "cached-writes")
	osd.Signal(t, unix.SIGCONT)

	harness.Await(t, func() error {
		if output, _ := harness.Try(exec.Command("pgrep", "-f", "ceph-fuse.*"+d.PoolPath())); output != "" {
			return fmt.Errorf("ceph-fuse %s is still running", output)
		}
		return nil
	})
	shares.Settle(d)
	require.Equal(t, "cached", d.Read(d.Mount("m", harness.Named("data"))))
	shares.Remove(d, "data", dir)
}

func TestCephFSThroughTheKernel(t *testing.T) {
	if !guest.Inside() {
		ceph, c := prepareCeph(t, "kernel")
		guest.Rerun(t, guest.Options{
			Modules: []string{"ceph", "aes_generic", "cbc", "gcm", "ctr", "ghash_generic", "hmac", "sha256_generic"},
			Env:     []string{"CEPH_KEYRINGS=" + c.keyrings, shares.Expose(t, ceph)},
		})
		return
	}
	c := cephCases{server: shares.Remote(), mounter: "kernel", keyrings: os.Getenv("CEPH_KEYRINGS")}
	s := c.subject()
	// The kernel gives mounts with other options another client.
	s.SecondPool, s.KeepsWrites = c.poolOf("tenant", "path: /tenant, mountOptions: [ms_mode=secure]"), true
	shares.Run(t, s)
	t.Run("quota", c.quota)
	t.Run("snapshots", c.snapshots)
	t.Run("existing", c.existing)
	t.Run("eviction", c.eviction)
	t.Run("refusals", c.refusals)
	t.Run("conformance", func(t *testing.T) {
		backendtest.Run(t, backendtest.Subject{Pool: "name: test\n" + s.Pool, Size: 16 * backends.MiB})
	})
}

func (c cephCases) refusals(t *testing.T) {
	provision := []string{"provision", harness.Named("data", "size", "16Mi")}
	fails := func(pool, code, cause string) {
		t.Helper()
		require.Contains(t, shares.NewDriver(t, pool).Fails(code, provision...), cause)
	}
	fails(c.poolOf("tenant", ""), "Invalid", "no setting path")
	fails(c.poolOf("tenant", "path: /"), "Denied", "ceph auth get client.tenant")
	fails(c.poolOf("tenant", "path: /tenant/missing"), "Unavailable", `no directory "/tenant/missing"`)
	fails(c.poolOf("tenant", "path: /tenant, fsName: none"), "Unavailable", map[string]string{"fuse": "no filesystem none", "kernel": "a wrong fsName"}[c.mounter])
	fails(c.poolOf("plain", "path: /old/app"), "Denied", "the flag p")

	d := shares.NewDriver(t, c.poolOf("quotas", "path: tenant/, fsName: files"))
	d.Seed()
	require.Contains(t, d.Fails("Denied", "provision", harness.Named("clone", "fromVolume", "data")), "the flag s")
	shares.Settle(d)
	require.Len(t, strings.Fields(c.inPool(d, "find subvolumes volumes -mindepth 1 -maxdepth 1")), 2)
	fails(c.poolOf("tenant", "path: /tenant/"+d.Pool+"/"+c.inPool(d, "echo subvolumes/*/*/data")), "Invalid", "inside another subvolume")
	shares.Remove(d, "data")
}
