package kernel

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/kills"
	"stowage/tests/sandbox"
)

func TestKillsAtEveryStep(t *testing.T) {
	t.Parallel()
	onEachSubject(t, kills.Run)
}

func TestFaultsAtEveryStep(t *testing.T) {
	t.Parallel()
	onEachSubject(t, kills.Inject)
}

func onEachSubject(t *testing.T, test func(*testing.T, kills.Subject)) {
	tools := []string{"mkfs.ext4", "e2fsck", "resize2fs", "blkid", "mkfs.xfs", "xfs_growfs"}
	sandbox.Need(t, tools...)
	t.Run("image", func(t *testing.T) {
		test(t, kills.Subject{Pool: imagePool, Has: []kills.Ability{kills.Devices, kills.Copies, kills.Rollbacks, kills.Images}, Tools: tools})
	})
	t.Run("dir", func(t *testing.T) { test(t, kills.Subject{Pool: dirPool}) })
}

func TestAKillDuringMkfsConverges(t *testing.T) {
	d := newDriver(t, imagePool)
	options := named("data", "size", "16Mi")
	// mkfs outlives the driver, and writes once the next call is under way.
	slow := d.WithTool("mkfs.ext4", `for last; do :; done; echo junk 1<>"$last"; kill -9 $PPID; /bin/sleep 0.5; $REAL "$@" && : >`+d.Path("finished"))
	require.Error(t, slow.Command("provision", options).Run())
	require.Empty(t, d.Volumes())

	d.OK("provision", options)
	require.FileExists(t, d.Path("finished"), "the orphan held the lock")
	d.Seed()
	d.RequireSeed()
}

func TestKillsBetweenLoopSetUpAndMountLeakNoDevice(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir, steps := d.Path("m"), []string{"loop-configured", "opened", "staged"}
	for cycle := range 200 {
		d.KillAt(steps[cycle%len(steps)], "mount", dir, named("data"))
		require.Empty(t, sandbox.Mounts(t, dir))
		switch cycle % 4 {
		case 0:
			continue // the next kill lands on these leftovers
		case 1:
			d.RequireSeed()
		case 2:
			d.Unmount(dir)
		case 3:
			d.Text("gc")
		}
		d.RequireNoLeftovers()
	}
	d.RequireSeed()
}

func TestDeleteRacingUnmountLeaksNoDevice(t *testing.T) {
	d := newDriver(t, imagePool)
	for range 30 {
		dir := d.Mount("m", named("data", "size", "4Mi"))
		codes := d.AtOnce([]string{"unmount", dir}, []string{"delete", named("data")})
		require.Equal(t, 2, codes[""]+codes["InUse"], codes)
		require.Len(t, d.Volumes(), codes["InUse"])
		d.OK("delete", named("data"))
		d.RequireNoLeftovers()
	}
}

func TestACopyIsWholeAfterAKilledGrowthOfItsSource(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	d.KillAt("image-extended", "expandvolume", named("data"), "", "48Mi", "16Mi")
	d.Text("snapshot", "create", "data", "monday")
	d.RequireSeed()
	require.EqualValues(t, 48*mebibyte, d.Describe("data").Size, "the filesystem now fills the file")
	for name, source := range map[string][]string{"clone": {"fromVolume", "data"}, "restored": {"fromSnapshot", "monday"}} {
		for range 2 {
			d.OK("provision", named(name, source...))
		}
		require.EqualValues(t, 48*mebibyte, d.Describe(name).Size)
		require.Equal(t, "precious", d.Read(d.Mount(name, named(name))))
		d.Unmount(d.Path(name))
	}
}
