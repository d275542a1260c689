//go:build e2e

package storage

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

// These tests map nothing, and so need no guest. TestTheKernelsClientAtItsLimits has one.

func TestAFeatureThatTheKernelLacksIsRefusedAtProvision(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	journaled := named("data", "size", "16Mi", "imageFeatures", "layering,exclusive-lock,journaling")
	kernel := harness.NewNamedDriver(t, "journal", ceph.Pool("keyFile: "+ceph.KeyFile))
	require.Contains(t, kernel.Fails("Invalid", "provision", journaled), "mapper to nbd")
	require.Empty(t, kernel.Names())

	fuse := harness.NewNamedDriver(t, "journal", cephPool(t))
	fuse.OK("provision", journaled)
	require.Contains(t, ceph.Admin(t, "rbd info "+backends.Key("journal", "data")), "journaling")
}

func TestCopiesLeaveAnImageFewEnoughSnapshotsForTheKernel(t *testing.T) {
	t.Parallel()
	ceph := servers.GetSecondCeph(t)
	d := harness.NewNamedDriver(t, "snapshots", ceph.NewPool(t, "snapshots", "mapper: kernel"))
	d.OK("provision", named("data", "size", "16Mi"))
	image := backends.Key(d.Pool, "data")
	count := func() string { return ceph.Admin(t, "rbd snap ls --all snapshots/"+image+" | tail -n +2 | wc -l") }
	info := func(name string) string { return ceph.Admin(t, "rbd info snapshots/"+backends.Key(d.Pool, name)) }
	content := func(name string) string {
		return ceph.Admin(t, "rbd export --no-progress snapshots/"+backends.Key(d.Pool, name)+" - | md5sum")
	}
	ceph.Admin(t, "rbd bench --io-type write --io-total 1M snapshots/"+image)

	ceph.AddSnapshots(t, "snapshots", image, 449)
	d.Text("snapshot", "create", "data", "instant")
	require.Contains(t, info("snapshot:instant"), "parent:")
	require.Equal(t, "450", count(), "the last of which is in the trash")

	d.Text("snapshot", "create", "data", "full")
	d.OK("provision", named("clone", "fromVolume", "data"))
	require.Equal(t, "450", count())
	for _, name := range []string{"snapshot:full", "clone"} {
		require.NotContains(t, info(name), "parent:")
		require.Equal(t, content("data"), content(name))
	}

	ceph.AddSnapshots(t, "snapshots", image, 50)
	require.Contains(t, d.Fails("Conflict", "provision", named("more", "fromVolume", "data")), "rbd snap ls --all")
	require.Equal(t, "500", count())

	// RBD_MAX_SNAP_COUNT in drivers/block/rbd.c is 510. With one more, Linux 6.1 hangs in the map.
	ceph.AddSnapshots(t, "snapshots", image, 11)
	require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), named("data")), "511 snapshots")
}

func TestMapOptionsAreOnlyThoseThatKeepTheDataSafe(t *testing.T) {
	t.Parallel()
	pool := func(settings string) harness.Driver {
		return harness.NewNamedDriver(t, "options", "backend: rbd\nsettings: {monitors: ["+harness.HostIP+"], "+settings+"}")
	}
	pool("mapOptions: [ms_mode=secure, 'crush_location=rack:a|zone:b', noshare]").OK("init")
	for settings, cause := range map[string]string{
		"mapOptions: [osd_request_timeout=5]":       "ms_mode",
		"mapOptions: ['ms_mode=crc --read-only']":   "letters",
		"mapOptions: [ms_mode=secure], mapper: nbd": "only for the mapper kernel",
	} {
		d := pool(settings)
		require.Contains(t, d.Fails("Invalid", "provision", named("data", "size", "16Mi")), cause)
	}
}
