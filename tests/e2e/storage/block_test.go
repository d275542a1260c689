//go:build e2e

package storage

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

func TestARawBlockVolumeIsFencedAndOutlivesATakeover(t *testing.T) {
	t.Parallel()
	a := onNode(harness.NewNamedDriver(t, "raw", cephPool(t)), "node-a")
	b := onNode(harness.NewNamedDriver(t, "raw", cephPool(t)), "node-b")
	data := named("data", "volumeMode", "Block", "size", "16Mi")
	onA := a.Mount("dev", data)
	a.WriteDevice(onA, "synced on a")
	harness.Run(t, "sync", onA)
	require.Contains(t, b.Fails("InUse", "mount", b.Path("dev"), data), "node-a")

	require.NoError(t, unix.Kill(fuseDaemon(a, "rbd-fuse"), unix.SIGKILL))
	require.Contains(t, a.Doctor(), "fault mounts")
	require.Contains(t, b.Text("takeover", "data"), "node-a is cut off")
	onB := b.Mount("dev", data)
	require.Equal(t, "synced on a", b.ReadDevice(onB))
	b.WriteDevice(onB, "written on b")
	b.Unmount(onB)

	// A's pod still has its dead device, which must not pass to anybody else.
	dead := sandbox.LoopDevices(a.Root)
	require.Contains(t, a.Fails("InUse", "mount", a.Path("second"), data), "taken over")
	require.Equal(t, dead, sandbox.LoopDevices(a.Root))
	require.Error(t, exec.Command("dd", "if=/dev/zero", "of="+onA, "count=1", "conv=fsync").Run())
	a.Unmount(onA)
	require.Equal(t, "written on b", a.ReadDevice(a.Mount("dev", data)))
	a.Unmount(onA)
	requireNoDaemon(a)
}

func TestAnExistingImageIsARawDeviceOrAFilesystemButNotBoth(t *testing.T) {
	t.Parallel()
	d := harness.NewNamedDriver(t, "rawpv", cephPool(t))
	servers.GetCeph(t).Admin(t, "rbd create --size 16M --image-feature layering old-raw")
	raw, files := named("pv.1", "existing", "old-raw", "volumeMode", "Block"), named("pv.2", "existing", "old-raw")
	device := d.Mount("dev", raw)
	harness.Run(t, "mkfs.ext4", "-q", "-E", "nodiscard", device)
	d.Fails("Conflict", "mount", d.Path("m"), files)
	d.OK("expandfs", files, "", "", "32Mi", "")
	require.EqualValues(t, 32<<20, d.DeviceSize(device))
	d.Unmount(device)

	dir := d.Mount("m", files)
	require.Equal(t, "1", harness.Run(t, "sh", "-c", `echo $(($(stat -fc '%b * %S' "$0") < 16 << 20))`, dir), "only the device was grown")
	d.Fails("Conflict", "mount", device, raw)
	d.Unmount(dir)
}
