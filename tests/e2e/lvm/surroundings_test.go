//go:build e2e && soak

package lvm

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/copies"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/trees"
)

func TestSurroundings(t *testing.T) {
	if ranInGuest(t) {
		return
	}
	t.Run("a thin volume's life through FlexVolume", func(t *testing.T) { lifeThroughFlexVolume(t, thin) })
	t.Run("a thick volume's life through CSI", func(t *testing.T) { lifeThroughCSI(t, thick) })
	t.Run("files and copies on used extents show no old data", filesOnUsedExtents)
	t.Run("existing storage is mounted and grown, and never removed", existing)
	t.Run("other logical volumes are left alone", othersVolumes)
	t.Run("a thin pool refuses volumes before it is full", fullThinPool)
	t.Run("a thin pool that does not zero has no raw block volumes", thinPoolWithoutZeroing)
	t.Run("a group that lacks a disk is not empty", partialGroup)
	t.Run("a new group with the old name is not the pool's", replacedGroup)
	t.Run("a copy whose snapshot overflows spares its source", overflow)
	t.Run("a pod's group with the node's name is ignored", nestedGroup)
	t.Run("a suspended device is resumed", suspendedDevice)
	t.Run("xfs is cloned and grown", xfs)
	t.Run("a volume moves in from image", moveFromImage)
	t.Run("udev is running", withUdev)
}

func filesOnUsedExtents(t *testing.T) {
	d := usedGroup(t, 81)
	dir := d.Mount("m", named("data", "size", "16Mi"))
	d.OK("expandfs", named("data"), "", dir, "48Mi", "16Mi")
	shell(d, "fallocate --length 36M m/all; sync; echo 3 >/proc/sys/vm/drop_caches; cmp -n 36M m/all /dev/zero")
	d.Unmount(dir)
	shell(d, "e2fsck -fn /dev/used/"+logicalVolume(d, "data"))

	d.OK("provision", named("raw", "volumeMode", "Block", "size", "8Mi"))
	d.OK("provision", named("larger", "volumeMode", "Block", "fromVolume", "raw", "size", "24Mi"))
	d.Mount("dev", named("larger", "volumeMode", "Block"))
	shell(d, "cmp -n 24M dev /dev/zero")
	d.Unmount(d.Path("dev"))
}

func existing(t *testing.T) {
	d, legacy := newDriver(t, thick), named("pv", "existing", "legacy")
	d.WriteFile("tree/file", "old")
	shell(d, `lvcreate -qq --yes --name legacy --size 16m node-vg; mkfs.ext4 -q -d tree /dev/node-vg/legacy; lvchange --activate n node-vg/legacy
		lvcreate -qq --yes --name blank --size 8m node-vg`)
	dir := d.Mount("m", legacy)
	require.Equal(t, "old", d.Read(dir))
	d.OK("expandfs", legacy, "", dir, "48Mi", "16Mi")
	shell(d, "fallocate --length 30M m/large")
	d.Unmount(dir)
	d.Call("delete", legacy)
	require.Equal(t, "48.00m", shell(d, "lvs --noheadings --options lv_size,lv_tags node-vg/legacy"))
	require.Empty(t, d.Names())

	d.Seed()
	for name, code := range map[string]string{"blank": "Conflict", "absent": "NotFound", "thin": "Invalid", "node-vg/legacy": "Invalid", "--yes": "Invalid", logicalVolume(d, "data"): "Invalid"} {
		d.Fails(code, "mount", dir, named("pv", "existing", name))
	}
	d.OK("delete", named("data"))
}

func othersVolumes(t *testing.T) {
	d := newDriver(t, thick)
	namesake, ours := logicalVolume(d, "theirs"), "node-vg/"+logicalVolume(d, "data")
	d.Seed()
	shell(d, "lvcreate -qq --yes --size 4m --addtag stowage.draft --name "+namesake+" node-vg; lvcreate -qq --snapshot --size 4m --name backup "+ours)
	d.Fails("Conflict", "provision", named("theirs", "size", "4Mi"))
	d.Fails("Conflict", "delete", named("theirs"))
	require.Contains(t, d.Fails("InUse", "delete", named("data")), "snapshot backup")

	// A volume that has lost its labels is no draft.
	tag := shell(d, "lvs --noheadings --options lv_tags "+ours+" | grep -o 'stowage.labels=[^,]*'")
	shell(d, "lvchange --deltag "+tag+" "+ours)
	d.Text("gc")
	require.Contains(t, refusal(d, "ls"), "missing or damaged")
	shell(d, "lvchange --addtag "+tag+" "+ours+"; lvremove --yes node-vg/backup node-vg/"+namesake)
	d.RequireSeed()
	d.OK("delete", named("data"))
}

func fullThinPool(t *testing.T) {
	d := newDriver(t, "backend: lvm\nsettings: {volumeGroup: node-vg, thinPool: small}\n")
	require.Contains(t, d.Fails("Unavailable", "provision", named("data", "size", "8Mi")), `no thin pool "small"`)
	shell(d, "lvcreate -qq --type thin-pool --name small --size 40m node-vg; lvchange --errorwhenfull y node-vg/small; lvchange --activate n node-vg/small")
	empty := measure(d)
	require.Equal(t, space{Total: 40 << 20, Free: 36 << 20, Largest: 36 << 20, Device: "lvm:node-vg/small", ThinMetadata: empty.ThinMetadata}, empty)
	require.Positive(t, empty.ThinMetadata)
	d.Fails("NoSpace", "provision", named("huge", "size", "40Mi"))
	d.Seed()
	for _, name := range []string{"a", "b"} {
		d.Mount(name, named(name, "volumeMode", "Block", "size", "36Mi"))
	}
	shell(d, "dd if=/dev/zero of=a bs=1M count=32 oflag=direct")
	require.Contains(t, d.Doctor(), "warning thin-pool")

	shell(d, "dd if=/dev/zero of=b bs=1M count=4 oflag=direct")
	require.Contains(t, d.Fails("NoSpace", "provision", named("more", "size", "4Mi")), "of its data space")
	d.Fails("NoSpace", "provision", named("more", "fromVolume", "data"))
	d.Fails("NoSpace", "expandvolume", named("data"), "", "32Mi", "16Mi")
	nearlyFull := measure(d)
	require.Zero(t, nearlyFull.Largest)
	require.InDelta(t, 0.945, nearlyFull.ThinData, 0.045)
	require.Contains(t, d.Doctor(), "fault thin-pool")

	shell(d, "if dd if=/dev/zero of=b bs=1M count=36 oflag=direct; then exit 1; fi")
	d.Fails("NoSpace", "provision", named("more", "size", "4Mi"))
	d.Unmount(d.Path("a"), d.Path("b"))
	d.OK("delete", named("a"))
	d.OK("provision", named("more", "size", "4Mi"))
	d.RequireSeed()
	shell(d, "lvremove --yes node-vg/small")
}

func thinPoolWithoutZeroing(t *testing.T) {
	d := newDriver(t, "backend: lvm\nsettings: {volumeGroup: node-vg, thinPool: dirty}\n")
	shell(d, "lvcreate -qq --type thin-pool --name dirty --size 40m --zero n node-vg")
	require.Contains(t, d.Fails("Invalid", "provision", named("raw", "volumeMode", "Block", "size", "8Mi")), "lvchange --zero y node-vg/dirty")
	require.Contains(t, d.Doctor(), "warning thin-zeroing")
	d.Seed()
	shell(d, "lvremove --yes node-vg/dirty")
}

func partialGroup(t *testing.T) {
	d := newDriver(t, "backend: lvm\nsettings: {volumeGroup: pair}\n")
	shell(d, "vgcreate -qq pair /dev/vdc /dev/vdd")
	d.Seed()
	d.OK("provision", named("across", "size", "300Mi"))
	shell(d, "vgchange -qq --activate n pair; dd if=/dev/vdd of=head bs=1M count=1; dd if=/dev/zero of=/dev/vdd bs=1M count=1 conv=fsync")
	d.RequireSeed()
	require.Equal(t, []string{"across", "data"}, d.Names())
	d.Fails("Unavailable", "mount", d.Path("m"), named("across"))
	require.Contains(t, d.Fails("Unavailable", "provision", named("new", "size", "4Mi")), "missing a physical volume")
	d.Fails("Unavailable", "delete", named("across"))
	d.Fails("Unavailable", "delete", named("absent"))
	require.Contains(t, d.Doctor(), "fault storage")

	shell(d, "dd if=head of=/dev/vdd conv=fsync")
	d.Unmount(d.Mount("m", named("across")))
	shell(d, "vgchange -qq --activate n pair; vgexport pair")
	require.Contains(t, d.Fails("Unavailable", "delete", named("data")), "exported")
	shell(d, "vgimport pair; vgremove -qq --force pair; wipefs -qa /dev/vdc /dev/vdd")
}

func replacedGroup(t *testing.T) {
	d := newDriver(t, "backend: lvm\nsettings: {volumeGroup: replaced}\n")
	shell(d, "vgcreate -qq replaced /dev/vdc")
	d.Text("install", "--plugin-dir", d.Path("plugins"))
	d.Argv, d.Env = []string{d.Path("plugins", "stowage~local", "local")}, []string{"STOWAGE_ROOT=" + d.Root}
	d.Seed()
	shell(d, "vgremove -qq --force replaced; vgcreate -qq replaced /dev/vdc")
	require.Contains(t, d.Fails("Unavailable", "mount", d.Path("m"), named("data", "size", "8Mi")), "--new-storage")
	shell(d, "vgremove -qq replaced; wipefs -qa /dev/vdc")
}

func overflow(t *testing.T) {
	d := newDriver(t, thick)
	dir := d.Mount("m", named("data", "size", "64Mi"))
	d.Write(dir, "precious")
	var said strings.Builder
	clone := d.WithFault("stop:captured").Command("provision", named("copy", "fromVolume", "data"))
	clone.Stdout = &said
	require.NoError(t, clone.Start())
	harness.AwaitStopped(t, clone.Process.Pid)
	shell(d, "yes | head -c 40M >m/large; sync m/large")
	require.NoError(t, clone.Process.Signal(unix.SIGCONT))
	require.Error(t, clone.Wait())
	require.Contains(t, said.String(), "was overwritten while it was being copied")
	require.Equal(t, []string{logicalVolume(d, "data")}, logicalVolumes(d))

	shell(d, "fsfreeze --freeze m")
	require.Contains(t, d.Fails("InUse", "provision", named("copy", "fromVolume", "data")), "frozen")
	shell(d, "fsfreeze --unfreeze m")
	d.Unmount(dir)
	d.RequireSeed()
	shell(d, "lvremove --yes @stowage.pool=local")
}

func nestedGroup(t *testing.T) {
	d, raw := newDriver(t, thick), named("raw", "volumeMode", "Block", "size", "256Mi")
	// The machine in the pod has never heard of the node's group.
	shell(d, "rm -rf /dev/node-vg; vgcreate -qq --devices /dev/vdc node-vg /dev/vdc; dd if=/dev/vdc of=head bs=1M count=1; wipefs -qa /dev/vdc")
	d.Mount("dev", raw)
	shell(d, "dd if=head of=dev conv=fsync")
	d.Unmount(d.Path("dev"))
	d.Mount("dev", raw)
	require.Contains(t, shell(d, "pvscan --cache >/dev/null 2>&1; vgs node-vg 2>&1 || true"), "Multiple VGs found", "the node's own commands see it")
	d.Seed()
	require.Contains(t, d.Doctor(), "warning nested-lvm")

	// The node's own filter still applies.
	require.NoError(t, os.WriteFile("/etc/lvm/lvm.conf", []byte(`devices { global_filter = ["r|^/dev/vdb$|"] }`), 0o644))
	require.Contains(t, d.Fails("Unavailable", "delete", named("data")), "not found")
	require.NoError(t, os.WriteFile("/etc/lvm/lvm.conf", []byte(`devices { global_filter = ["r|^/dev/loop|"] }`), 0o644))
	require.NotContains(t, d.Doctor(), "warning nested-lvm")
	require.NoError(t, os.Remove("/etc/lvm/lvm.conf"))
	d.Unmount(d.Path("dev"))
	shell(d, "lvremove --yes @stowage.pool=local")
}

func suspendedDevice(t *testing.T) {
	d := newDriver(t, thick)
	d.Seed()
	suspend := "dmsetup suspend node--vg-" + strings.ReplaceAll(logicalVolume(d, "data"), "-", "--")
	shell(d, suspend)
	require.Contains(t, d.Doctor("--fix"), "fixed volumes fixable")
	shell(d, suspend)
	d.RequireSeed()
	d.OK("delete", named("data"))
}

func xfs(t *testing.T) {
	d := newDriver(t, thin)
	dir := d.Mount("m", named("data", "size", "300Mi", "fsType", "xfs"))
	d.Write(dir, "precious")
	d.OK("provision", named("copy", "fromVolume", "data", "size", "400Mi"))
	require.Equal(t, "precious", d.Read(d.Mount("copy", named("copy"))))
	shell(d, "fallocate --length 280M copy/large")
	d.Unmount(dir, d.Path("copy"))
	shell(d, "lvremove --yes @stowage.pool=local")
}

func moveFromImage(t *testing.T) {
	from, to := harness.NewDriver(t, "backend: image\n"), harness.NewDriver(t, thick) // the lite build does not move volumes
	dir := from.Mount("pod", named("data", "size", "96Mi"))
	trees.Grow(t, dir, 1, 40)
	move := copies.Piped(t, from.Command("send"), to.Command("receive"), copies.Job{Volume: "data"}, copies.Job{Options: map[string]string{"name": "data", "size": "96Mi"}}, nil)
	move.AwaitFirstPass()
	require.Empty(t, to.Names())
	from.Write(dir, "written during the move")
	want := trees.Describe(t, dir)
	from.Unmount(dir)
	move.Complete()
	require.Equal(t, want, trees.Describe(t, to.Mount("pod", named("data"))))
	require.Equal(t, 96*backends.MiB, to.Describe("data").Size)
	to.Unmount(to.Path("pod"))
	to.OK("delete", named("data"))
}

// withUdev runs the driver as the agent does, where udev's semaphores are out of its reach.
func withUdev(t *testing.T) {
	d := newDriver(t, thick).Under("/usr/bin/unshare", "--ipc")
	udev := (&harness.Daemon{Argv: []string{"/lib/systemd/systemd-udevd"}, Env: []string{"SYSTEMD_IGNORE_CHROOT=1"}, Log: d.Path("udev.log")}).Start(t)
	defer udev.Kill(t)
	harness.Await(t, func() error { return errorOf(os.Stat("/run/udev/control")) })
	dir := d.Mount("m", named("data", "size", "16Mi"))
	d.Write(dir, "precious")
	d.OK("expandfs", named("data"), "", dir, "32Mi", "16Mi")
	d.OK("provision", named("copy", "fromVolume", "data"))
	d.Unmount(dir)
	require.Contains(t, shell(d, "SYSTEMD_IGNORE_CHROOT=1 udevadm settle; cat /run/udev/data/*"), "DM_NAME=node--vg-stowage.data", "udev has seen the device")
	d.OK("delete", named("data"))
	require.Equal(t, "precious", d.Read(d.Mount("m", named("copy"))))
	d.Unmount(dir)
	d.OK("delete", named("copy"))
}
