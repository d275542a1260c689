package kernel

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/sandbox"
)

func onBothFilesystems(t *testing.T, test func(t *testing.T, d driver, fsType string, size int64)) {
	t.Parallel()
	for fsType, size := range map[string]int64{"ext4": 64 * mebibyte, "xfs": 300 * mebibyte} {
		t.Run(fsType, func(t *testing.T) {
			sandbox.Need(t, "mkfs."+fsType)
			test(t, newDriver(t, imagePool), fsType, size)
		})
	}
}

func itoa(n int64) string { return strconv.FormatInt(n, 10) }

// fill writes until the volume is full, and returns the bytes that fitted.
func fill(t *testing.T, file string) (written int64) {
	t.Helper()
	// By a child: a descriptor of ours could linger in another test's fork.
	output, err := exec.Command("dd", "if=/dev/zero", "of="+file, "bs=1M", "count=2048").CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(output), "No space left on device")
	info, err := os.Stat(file)
	require.NoError(t, err)
	return info.Size()
}

func TestAFullVolumeGrowsAndNeverShrinks(t *testing.T) {
	onBothFilesystems(t, func(t *testing.T, d driver, fsType string, size int64) {
		options := named("data", "requestBytes", itoa(size), "fsType", fsType)
		dir := d.Mount("m", options)
		d.Write(dir, "precious")
		fitted := fill(t, filepath.Join(dir, "first"))
		require.Less(t, fitted, size)
		require.Greater(t, fitted, size*2/3)

		reply := d.Call("expandfs", named("data"), "", dir, itoa(2*size), itoa(size))
		if reply.Status != "Success" {
			require.Equal(t, "ext4", fsType, reply.Output)
			require.Regexp(t, `"InUse".*next mount finishes`, reply.Output)
			d.Unmount(d.Mount("second", options))
			require.True(t, d.Describe("data").Growing, "another pod starts meanwhile")
			d.Unmount(dir)
			d.Mount("m", options)
		}
		d.OK("expandfs", named("data"), "", dir, itoa(2*size), itoa(size))
		require.Greater(t, fill(t, filepath.Join(dir, "second")), size*3/4)
		require.NoDirExists(t, filepath.Join(dir, "lost+found"))

		grown := capacity(t, dir)
		d.OK("expandfs", named("data"), "", dir, itoa(size), itoa(2*size))
		d.Unmount(dir)
		require.Equal(t, grown, capacity(t, d.Mount("m", options)))
		require.Equal(t, "precious", d.Read(dir))
		d.Unmount(dir)
	})
}

func TestAnUnmountedVolumeGrows(t *testing.T) {
	onBothFilesystems(t, func(t *testing.T, d driver, fsType string, size int64) {
		d.Seed("size", itoa(size), "fsType", fsType)
		d.OK("expandfs", named("data"), "", "", itoa(2*size), itoa(size))
		require.False(t, d.Describe("data").Growing)
		d.OK("expandvolume", named("data"), "", itoa(3*size), itoa(2*size))
		require.True(t, d.Describe("data").Growing)
		d.Fails("NoSpace", "expandfs", named("data"), "", "", "900Ti", "0")

		dir := d.Mount("m", named("data"))
		require.Greater(t, capacity(t, dir), size*5/2)
		d.Fails("Conflict", "expandfs", named("other"), "", dir, "1Gi", "0")
		d.Unmount(dir)
		d.RequireSeed()
	})
}

func TestSpaceStaysReserved(t *testing.T) {
	onBothFilesystems(t, func(t *testing.T, d driver, fsType string, size int64) {
		d.OK("provision", named("data", "size", itoa(size), "fsType", fsType))
		image := d.image()
		require.GreaterOrEqual(t, allocated(t, image), size, "after mkfs")
		d.OK("expandfs", named("data"), "", "", itoa(3*size), "0")
		require.GreaterOrEqual(t, allocated(t, image), 3*size, "after growth")

		dir := d.Mount("m", named("data"))
		_ = exec.Command("fstrim", dir).Run() // it is refused
		require.GreaterOrEqual(t, allocated(t, image), 3*size, "after fstrim")
		if fsType == "ext4" {
			require.Contains(t, run(t, "findmnt", "-no", "OPTIONS", dir), "noinit_itable", "lazy initialisation would punch holes")
		}
		device := filepath.Base(sandbox.LoopDevices(d.Dir)[0])
		require.Equal(t, "1\n", run(t, "cat", "/sys/block/"+device+"/loop/dio"))
		d.Unmount(dir)
		require.DirExists(t, "/sys/block/"+device+"/loop", "it has a file, so its refusal of discards passes to no other user")

		d.Mount("m", named("data"))
		require.Equal(t, []string{"/dev/" + device}, sandbox.LoopDevices(d.Dir))
		_ = exec.Command("fstrim", dir).Run()
		require.GreaterOrEqual(t, allocated(t, image), 3*size, "after fstrim on a device that was a spare")
		d.Unmount(dir)
	})
}

func TestAThinPoolReservesNothing(t *testing.T) {
	d := newDriver(t, "backend: image\nsettings: {thin: true, keepFree: 0}")
	dir := d.Mount("m", named("data", "size", "1Gi"))
	run(t, "dd", "if=/dev/zero", "of="+dir+"/big", "bs=1M", "count=64", "conv=fsync")
	require.Greater(t, allocated(t, d.image()), int64(64*mebibyte))
	run(t, "sh", "-c", `rm "$0/big" && sync -f "$0" && fstrim "$0"`, dir)
	require.Less(t, allocated(t, d.image()), int64(48*mebibyte))
	d.Unmount(dir)
}

// onSmallDisk gives the pool 64 MiB.
func onSmallDisk(d driver) { d.onDisk("64M", "mkfs.ext4 -m0 -T largefile -J size=4") }

func TestTwoVolumesCannotCountOnTheSameSpace(t *testing.T) {
	d := newDriver(t, "backend: image")
	onSmallDisk(d)
	provision := func(name string) []string { return []string{"provision", named(name, "size", "48Mi")} }
	for range 5 {
		require.Equal(t, map[string]int{"": 1, "NoSpace": 1}, d.AtOnce(provision("a"), provision("b")))
		d.OK("delete", named(d.Names()[0]))
	}
	dir := d.Mount("m", named("a", "size", "48Mi"))
	_ = exec.Command("fstrim", dir).Run()
	require.Contains(t, d.Fails("NoSpace", provision("b")...), "keepFree")

	// Others fill the disk. The volume still takes all that it was promised.
	fill(t, filepath.Join(d.Root, "neighbour"))
	require.Greater(t, fill(t, filepath.Join(dir, "big")), int64(40*mebibyte))
	run(t, "sync", filepath.Join(dir, "big"))
	d.Fails("NoSpace", "provision", named("c", "size", "2Mi"))
	d.Unmount(dir)
	d.OK("delete", named("a"))
}

func TestAVolumeCanHaveMostOfAnXFSPool(t *testing.T) {
	sandbox.Need(t, "mkfs.xfs")
	d := newDriver(t, imagePool)
	d.onDisk("400M", "mkfs.xfs")
	d.Seed("size", "200Mi")
	d.OK("expandfs", named("data"), "", "", "290Mi", "200Mi")
	require.GreaterOrEqual(t, allocated(t, d.image()), int64(290*mebibyte))
}

func TestPodsStopWhenThePoolIsReadOnly(t *testing.T) {
	d := newDriver(t, imagePool)
	onSmallDisk(d)
	d.Seed()
	dir := d.Mount("m", named("data"))
	run(t, "mount", "--bind", "-o", "ro", d.Root, d.Root)
	require.Contains(t, d.Fails("Unavailable", "provision", named("new", "size", "4Mi")), "read-only")
	d.Unmount(dir)
	require.Empty(t, sandbox.LoopDevices(d.Root))
	require.NoError(t, unix.Unmount(d.Root, 0))
	d.Text("gc")
	d.RequireSeed()
}

func TestAWrongOrDamagedFilesystemIsNotTouched(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	image := d.image()
	before := digest(t, image)
	d.Fails("Conflict", "mount", d.Path("m"), named("data", "kubernetes.io/fsType", "xfs", "size", "300Mi"))
	require.Equal(t, before, digest(t, image))

	run(t, "dd", "if=/dev/zero", "of="+image, "bs=1024", "seek=1", "count=1", "conv=notrunc")
	before = digest(t, image)
	require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), named("data", "size", "16Mi")), "e2fsck")
	d.Fails("Conflict", "mountdevice", d.Path("m"), "", named("data"))
	d.Fails("Conflict", "mount", d.Path("m"), named("data", "size", "32Mi"))
	require.Equal(t, before, digest(t, image))
}

func TestAFilesystemMarkedAsFaultyIsChecked(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	image := d.image()
	run(t, "debugfs", "-w", "-R", "ssv state 2", image)
	dir := d.Mount("m", named("data"))
	require.Equal(t, "file\n", run(t, "ls", "-A", dir))
	d.Unmount(dir)
	require.Regexp(t, `state: +clean\n`, run(t, "dumpe2fs", "-h", image))
}
