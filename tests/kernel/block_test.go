package kernel

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func block(name string, more ...string) string {
	return named(name, append([]string{"volumeMode", "Block"}, more...)...)
}

// seedBlock makes the raw block volume "data", and leaves it mounted at the path that it returns.
func (d driver) seedBlock() string {
	path := d.Mount("dev", block("data", "size", "16Mi"))
	d.WriteDevice(path, "precious")
	return path
}

// inContainer gives a process a node of its own for the device at path, as a runtime does, and keeps that open.
func (d driver) inContainer(path string) *exec.Cmd {
	d.T.Helper()
	cmd := exec.Command("unshare", "--mount", "sh", "-ec",
		`mount -t tmpfs tmpfs "$1"; mknod "$1/xvda" b $(stat -c '0x%t 0x%T' "$0"); exec 3<>"$1/xvda"; echo ready; exec sleep 600`, path, sandbox.Dir(d.T))
	said, err := cmd.StdoutPipe()
	require.NoError(d.T, err)
	require.NoError(d.T, cmd.Start())
	d.T.Cleanup(func() { _ = cmd.Process.Kill() })
	_, err = bufio.NewReader(said).ReadString('\n')
	require.NoError(d.T, err)
	return cmd
}

// holder is the loop device on top of the volume's own.
func (d driver) holder() string {
	holders := sandbox.LoopsOnTop(sandbox.LoopDevices(d.Root))
	require.Len(d.T, holders, 1)
	return holders[0]
}

func TestARawBlockVolumeIsNeverTakenForAFilesystem(t *testing.T) {
	d := newDriver(t, imagePool)
	// One class serves both modes, so its options for a filesystem are passed over.
	made := d.OK("provision", block("data", "size", "16Mi", "fsType", "xfs", "mode", "0700", "mountOptions", "noatime"))
	require.Contains(t, made.Output, `"volumeMode":"Block"`)
	require.NotContains(t, made.Output, "fsType")
	require.EqualValues(t, 16*mebibyte, made.Volume.Size)
	require.GreaterOrEqual(t, allocated(t, d.image()), int64(16*mebibyte))
	require.Equal(t, "Block", d.Describe("data").VolumeMode)
	require.Contains(t, d.Text("ls"), "(block)")
	// The first release drops the labels that it does not know, but refuses this filesystem.
	require.Contains(t, run(t, "cat", filepath.Join(filepath.Dir(d.image()), "volume.json")), `"fsType":"block"`)

	// Its user may give it a filesystem, and may leave that damaged.
	path := d.Mount("dev", block("data"))
	run(t, "mkfs.ext4", "-q", "-E", "nodiscard", path)
	run(t, "debugfs", "-w", "-R", "ssv state 3", path)
	d.Unmount(path)
	require.NoFileExists(t, path)
	before := digest(t, d.image())
	for _, args := range [][]string{
		{"mount", d.Path("m"), named("data")}, {"mountdevice", d.Path("m"), "", named("data", "volumeMode", "filesystem")},
		{"provision", named("data", "size", "16Mi")}, {"provision", named("copy", "fromVolume", "data")},
	} {
		require.Contains(t, d.Fails("Conflict", args...), "is a raw block volume")
	}
	for _, flags := range [][]string{nil, {"--live"}} {
		require.Regexp(t, `^"data" is a raw block volume, and has no files`, d.Fails("Invalid", append([]string{"export", "data", "data.tar", "-ojson"}, flags...)...))
	}
	require.Equal(t, []string{"warning installation"}, d.Doctor("--fix"))
	d.Unmount(d.Mount("dev", block("data")))
	require.Equal(t, before, digest(t, d.image()))

	d.OK("expandvolume", named("data"), "", "32Mi", "")
	require.False(t, d.Describe("data").Growing)
	require.NoError(t, os.Truncate(d.image(), 16*mebibyte))
	require.Equal(t, before, digest(t, d.image()), "the filesystem in it has not been grown")
}

func TestWhoMayHaveARawBlockVolume(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	require.Contains(t, d.Fails("Conflict", "mount", d.Path("dev"), block("data")), "holds a filesystem")
	require.NoFileExists(t, d.Path("dev"))
	d.Fails("Conflict", "provision", block("data", "size", "16Mi"))
	d.Fails("Conflict", "provision", block("copy", "fromVolume", "data"))
	d.Fails("Denied", "provision", block("shop/copy", "fromVolume", "data"))
	d.Fails("Denied", "mount", d.Path("dev"), fromPod("shop", "scratch", "size", "16Mi", "volumeMode", "Block"))
	d.Fails("Invalid", "provision", named("other", "size", "16Mi", "volumeMode", "raw"))
	d.Fails("Invalid", "provision", named("other", "size", "16Mi", "fsType", "block"))
	require.Contains(t, newLoneDriver(t, dirPool).Fails("Invalid", "provision", block("other", "size", "16Mi")), "no raw block volumes")
	require.Equal(t, []string{"data"}, d.Names())

	d.OK("provision", block("pv.1", "size", "16Mi"))
	for _, path := range []string{d.Path("seed"), d.WriteFile("notes", "mine")} {
		d.Fails("Invalid", "mount", path, block("pv.1"))
	}
	require.Equal(t, "mine", run(t, "cat", d.Path("notes")))
	path := d.Mount("dev", fromPod("shop", "pv.1", "volumeMode", "Block"))
	d.Mount("dev", block("pv.1"))
	require.Len(t, sandbox.Mounts(t, path), 1)
	require.Contains(t, d.Fails("Conflict", "mount", path, block("pv.1", "readOnly", "true")), "already mounted writable")
	d.Fails("Conflict", "mount", path, named("data"))
	d.Fails("Conflict", "mount", path, block("other", "size", "16Mi"))
	d.Fails("InUse", "mount", d.Path("second"), block("pv.1", "kubernetes.io/claim.singlePod", "true"))
	d.Fails("InUse", "delete", named("pv.1"))
	d.Unmount(path)
}

func TestAReaderOfARawBlockVolumeCannotWrite(t *testing.T) {
	d := newDriver(t, imagePool)
	writer, reader := d.seedBlock(), d.Mount("reader", block("data", "mountOptions", "ro"))
	for _, attempt := range []string{`echo x >"$0"`, `blkdiscard -fz "$0"`, `blockdev --setrw "$0" && echo x >"$0"`} {
		require.Error(t, exec.Command("sh", "-c", attempt, reader).Run(), attempt)
	}
	require.Equal(t, "precious", d.ReadDevice(reader))
	mounts := d.Describe("data").Mounts
	require.Equal(t, []bool{false, true}, []bool{mounts[0].ReadOnly, mounts[1].ReadOnly})

	// The first reader keeps its cache alive.
	container := d.inContainer(reader)
	require.Equal(t, "precious", d.ReadDevice(reader))
	d.WriteDevice(writer, "changed")
	require.Equal(t, "changed", d.ReadDevice(d.Mount("later", block("data", "readOnly", "true"))))
	require.NoError(t, container.Process.Kill())
	_ = container.Wait()
	require.Equal(t, []string{"warning installation"}, d.Doctor())
	d.Unmount(writer, d.Path("later"))
	require.Equal(t, "changed", d.ReadDevice(reader))
	d.Unmount(reader)
}

func TestADeviceLastsForAsLongAsAnythingCanReachIt(t *testing.T) {
	for name, use := range map[string]func(d driver, path string) (end func()){
		"a container": func(d driver, path string) func() {
			container := d.inContainer(path)
			return func() { _, _ = container.Process.Kill(), container.Wait() }
		},
		"a bind": func(d driver, path string) func() {
			require.NoError(d.T, unix.Mount(path, d.WriteFile("bind", ""), "", unix.MS_BIND, ""))
			// Removing the file also takes the bind from the namespaces of other tests.
			return func() { run(d.T, "sh", "-ec", `umount "$0"; rm "$0"`, d.Path("bind")) }
		},
		"a loop device": func(d driver, _ string) func() {
			loop := harness.Run(d.T, "losetup", "--find", "--show", sandbox.LoopDevices(d.Root)[0])
			return func() { run(d.T, "losetup", "--detach", loop) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDriver(t, imagePool)
			path := d.seedBlock()
			device, end := sandbox.LoopDevices(d.Root), use(d, path)
			for _, args := range [][]string{{"unmount", path}, {"unmount", path}, {"delete", named("data")}} {
				d.Fails("InUse", args...)
			}
			require.Error(t, d.Command("gc").Run())
			require.Equal(t, device, sandbox.LoopDevices(d.Root))
			end()
			harness.Await(t, func() error { return d.Command("unmount", path).Run() })
			d.RequireNoLeftovers()
			require.Equal(t, "precious", d.ReadDevice(d.Mount("dev", block("data"))))
			d.Unmount(path)
		})
	}
}

func TestARawBlockVolumeAfterItsStateIsLost(t *testing.T) {
	d := newDriver(t, imagePool)
	path := d.seedBlock()

	// As after a reboot, the records are all that is left.
	run(t, "losetup", "--detach", d.holder())
	require.Contains(t, d.stats(path).Problem, "has been detached")
	require.Contains(t, d.Doctor(), "fault mounts")
	require.NoError(t, unix.Unmount(path, 0))
	require.Equal(t, "precious", d.ReadDevice(d.Mount("dev", block("data"))))
	require.NoError(t, unix.Unmount(path, 0))
	require.Equal(t, []string{"warning installation", "fixed records fixable"}, d.Doctor("--fix"))
	d.RequireNoLeftovers()

	// Now they alone are lost.
	path = d.Mount("kubelet/plugins/kubernetes.io/csi/volumeDevices/publish/pv/uid", block("data"))
	run(t, "rm", "-r", d.PoolPath("records"), d.PoolPath("targets"))
	d.Fails("InUse", "delete", named("data"))
	d.Unmount(path)
	require.Equal(t, "precious", d.ReadDevice(d.Mount("dev", block("data"))))
	d.Unmount(d.Path("dev"))
}

func TestACopyOfARawBlockVolumeIsOfOneInstant(t *testing.T) {
	for _, mkfs := range []string{"mkfs.ext4", "mkfs.xfs"} {
		t.Run(mkfs, func(t *testing.T) {
			sandbox.Need(t, mkfs)
			d := newDriver(t, imagePool)
			d.onDisk("400M", mkfs)
			path := d.seedBlock()
			d.Text("snapshot", "create", "data", "quiet")

			// The call stops with the data captured, and a write comes before it goes on.
			hasReflinks := mkfs == "mkfs.xfs"
			var reply strings.Builder
			copying := d.WithFault("stop:device-captured").Command("snapshot", "create", "data", "busy", "-ojson")
			copying.Stdout = &reply
			require.NoError(t, copying.Start())
			require.NoError(t, unix.Waitid(unix.P_PID, copying.Process.Pid, nil, unix.WSTOPPED, nil))
			d.WriteDevice(path, "changed")
			run(t, "sync", path)
			require.NoError(t, copying.Process.Signal(unix.SIGCONT))
			require.Equal(t, hasReflinks, copying.Wait() == nil, reply.String())
			require.Contains(t, reply.String(), map[bool]string{true: `"Block"`, false: "InUse"}[hasReflinks])
			require.Equal(t, hasReflinks, strings.Contains(d.Text("snapshot", "ls"), "busy"))

			d.Fails("InUse", "snapshot", "rollback", "quiet", "-ojson")
			d.OK("expandfs", named("data"), "", path, "32Mi", "")
			d.Unmount(path)
			d.Text("snapshot", "rollback", "quiet")
			require.Equal(t, "precious", d.ReadDevice(d.Mount("dev", block("data"))))
			require.EqualValues(t, 32*mebibyte, d.DeviceSize(path))
			d.OK("provision", block("undone", "fromSnapshot", "quiet.undo-1"))
			require.Equal(t, "changed", d.ReadDevice(d.Mount("undone", block("undone"))))
			d.Unmount(path, d.Path("undone"))
		})
	}
}

func TestASlowCopyOfARawBlockVolumeEndsAtTheFirstWrite(t *testing.T) {
	d := newDriver(t, imagePool)
	d.onDisk("100M", "mkfs.ext4")
	path := d.seedBlock()
	run(t, "dd", "if=/dev/urandom", "of="+path, "bs=1M", "count=16")
	copying := d.WithFault("stop:copying").Command("snapshot", "create", "data", "monday")
	require.NoError(t, copying.Start())
	chunks := 0
	for ; ; chunks++ {
		var status unix.WaitStatus
		_, err := unix.Wait4(copying.Process.Pid, &status, unix.WUNTRACED, nil)
		require.NoError(t, err)
		if !status.Stopped() {
			require.Equal(t, 1, status.ExitStatus())
			break
		}
		run(t, "dd", "if=/dev/zero", "of="+path, "count=1", "conv=fsync")
		require.NoError(t, copying.Process.Signal(unix.SIGCONT))
	}
	require.Positive(t, chunks)
	require.Less(t, chunks, 16)
	d.Unmount(path)
}

func TestShutdownReleasesARawBlockVolumeAndSparesDev(t *testing.T) {
	d := newLoneDriver(t, imagePool) // it signals whatever has a copy of its mounts
	path := d.seedBlock()
	container := d.inContainer(path)
	// As the kubelet does for each pod.
	require.NoError(t, unix.Mount(path, d.WriteFile("kubelets", ""), "", unix.MS_BIND, ""))
	run(t, "losetup", "--find", d.Path("kubelets"))
	devices := sandbox.Mounts(t, "/dev")

	d.With("PATH=" + filepath.Dir(d.WriteFile("tools/systemctl", "#!/bin/sh\necho stopping\n"))).Text("shutdown")
	require.ErrorContains(t, container.Wait(), "terminated")
	require.Equal(t, devices, sandbox.Mounts(t, "/dev"))
	d.RequireNoLeftovers()
	require.Equal(t, "precious", d.ReadDevice(d.Mount("dev", block("data"))))
	d.Unmount(path)
}

type stats struct {
	Name, VolumeMode, Problem string
	ReadOnly                  bool
	Total, Used, Free         int64
	Inodes                    struct{ Total, Used int64 }
}

func (d driver) stats(dir string) (s stats) {
	d.T.Helper()
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("stats", dir, "-ojson")), &s))
	return s
}

func TestStatsMeasureAndCheckOneMount(t *testing.T) {
	d := newDriver(t, imagePool)
	device := d.Mount("dev", block("raw", "size", "16Mi", "readOnly", "true"))
	require.Equal(t, stats{Name: "raw", VolumeMode: "Block", ReadOnly: true, Total: 16 * mebibyte}, d.stats(device))

	dir := d.Mount("m", named("data", "size", "16Mi"))
	before := d.stats(dir)
	require.Equal(t, capacity(t, dir), before.Total)
	require.Empty(t, before.Problem)
	run(t, "fallocate", "--length", "1M", dir+"/file")
	after := d.stats(dir)
	require.Equal(t, []int64{mebibyte, -mebibyte, 1}, []int64{after.Used - before.Used, after.Free - before.Free, after.Inodes.Used - before.Inodes.Used})
	run(t, "xfs_io", "-x", "-c", "shutdown", dir)
	require.Contains(t, d.stats(dir).Problem, "shut its filesystem down")
	d.Unmount(device, dir)
	d.Fails("NotFound", "stats", dir, "-ojson")

	d = newLoneDriver(t, dirPool)
	require.Equal(t, stats{Name: "data"}, d.stats(d.Mount("m", named("data", "size", "16Mi"))), "the figures would be the node's")
	d.Unmount(d.Path("m"))
}

func TestASnapshotIsReusedOnlyOnRequestAndForItsOwnVolume(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	d.OK("provision", named("other", "size", "16Mi"))
	first := d.Text("snapshot", "create", "--reuse", "data", "monday", "-ojson")
	d.Fails("Conflict", "snapshot", "create", "data", "monday", "-ojson")
	d.Fails("Conflict", "snapshot", "create", "--reuse", "other", "monday", "-ojson")
	d.OK("delete", named("data"))
	require.Equal(t, first, d.Text("snapshot", "create", "--reuse", "data", "monday", "-ojson"))
}
