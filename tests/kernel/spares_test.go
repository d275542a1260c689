package kernel

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/sandbox"
)

// spare returns the one loop device that the pool keeps for a next mount.
func (d driver) spare() string {
	d.T.Helper()
	spares := slices.Collect(maps.Keys(sandbox.Spares(d.Root)))
	require.Len(d.T, spares, 1)
	return spares[0]
}

func requireRemoved(t testing.TB, device string) {
	t.Helper()
	require.NoDirExists(t, "/sys/block/"+filepath.Base(device), "its refusal of discards must not pass to another user")
}

func TestASpareIsRemoved(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string]func(d driver){
		"with its volume": func(d driver) { d.OK("delete", named("data")) },
		"by gc":           func(d driver) { d.Text("gc") },
		"by uninstall": func(d driver) {
			d.Text("install", "--plugin-dir", d.Path("plugins"))
			d.Text("uninstall", "--plugin-dir", d.Path("plugins"))
		},
		"by gc after it was detached by hand": func(d driver) {
			run(d.T, "losetup", "--detach", d.spare())
			d.Text("gc")
		},
		"by a mount of an image that was replaced": func(d driver) {
			run(d.T, "sh", "-ec", `cp "$0" "$0.copy"; mv "$0.copy" "$0"`, d.image())
			d.RequireSeed()
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDriver(t, imagePool)
			d.Seed()
			spare := d.spare()
			remove(d)
			requireRemoved(t, spare)
		})
	}
}

func TestAPoolKeepsOnlySoManySpares(t *testing.T) {
	d := newDriver(t, imagePool)
	const limit = 16
	for n := range limit + 1 {
		dir := d.Mount("m", named(fmt.Sprint("v", n), "size", "2Mi"))
		device := sandbox.LoopDevices(d.Root)[0]
		if d.Unmount(dir); n == limit {
			requireRemoved(t, device)
		}
	}
	require.Len(t, sandbox.Spares(d.Root), limit)
	require.NotContains(t, fmt.Sprint(d.Doctor()), "loop-devices")
	d.Text("gc")
	require.Empty(t, sandbox.Spares(d.Root))
	require.Empty(t, run(t, "ls", d.PoolPath("spares")))
}

// A link outlives a reboot, after which its number may be any device's.
func TestAStaleLinkToASpareHarmsNoOtherDevice(t *testing.T) {
	d, other := newDriver(t, imagePool), newLoneDriver(t, imagePool)
	d.Seed()
	link := sandbox.Spares(d.Root)[d.spare()]
	dir := other.Mount("m", named("data", "size", "4Mi"))
	device := sandbox.LoopDevices(other.Root)[0]
	other.OK("attach", named("data"), "node") // so that a detach would show, as autoclear
	for _, use := range []func(){d.RequireSeed, func() { d.Text("gc") }, func() { d.OK("delete", named("data")) }} {
		d.Text("gc")
		require.NoError(t, os.Symlink(device, link))
		use()
		require.Equal(t, "0\n", run(t, "cat", "/sys/block/"+filepath.Base(device)+"/loop/autoclear"))
	}
	other.Unmount(dir)
	other.OK("detach", "data", "node")
}

func TestASpareDoesNotStayReadOnly(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir := d.Mount("m", named("data", "readOnly", "true"))
	run(t, "blockdev", "--setro", sandbox.LoopDevices(d.Root)[0])
	d.Unmount(dir)
	d.Write(d.Mount("m", named("data")), "written")
	d.Unmount(dir)
}

func TestTheLeakCheckFindsAStraySpare(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	spare := d.spare()
	for _, path := range []string{sandbox.Spares(d.Root)[spare], filepath.Dir(d.image())} {
		require.NoError(t, os.Rename(path, d.Path("aside")))
		require.Contains(t, fmt.Sprint(sandbox.Leftovers(t, d.PoolPath())), spare)
		require.NoError(t, os.Rename(d.Path("aside"), path))
	}
	run(t, "losetup", "--detach", spare)
	require.Contains(t, fmt.Sprint(sandbox.Leftovers(t, d.PoolPath())), spare)
	d.Text("gc")
}
