package kernel

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// onBothKindsOfPool runs a test where snapshots are copies, and where they are reflinks.
func onBothKindsOfPool(t *testing.T, test func(t *testing.T, d driver, fsType, size string)) {
	t.Parallel()
	sandbox.Need(t, "mkfs.xfs")
	for kind, mkfs := range map[string]string{"copied": "mkfs.ext4", "reflinked": "mkfs.xfs"} {
		for fsType, size := range map[string]string{"ext4": "64Mi", "xfs": "300Mi"} {
			t.Run(kind+" "+fsType, func(t *testing.T) {
				d := newDriver(t, imagePool)
				d.onDisk("2G", mkfs)
				test(t, d, fsType, size)
			})
		}
	}
}

// startWriter numbers files in dir, and notes each number outside once its file is synced.
func startWriter(d driver, dir string) (synced func() int, stop func()) {
	writer := exec.Command("sh", "-ec", `i=0; until [ -e "$1.stop" ]; do
		i=$((i + 1)); seq $i $((i + 2000)) >"$0/$i"; sync "$0/$i" "$0"; echo $i >>"$1"; done`, dir, d.WriteFile("synced", ""))
	require.NoError(d.T, writer.Start())
	synced = func() int { return strings.Count(run(d.T, "cat", d.Path("synced")), "\n") }
	return synced, func() {
		d.WriteFile("synced.stop", "")
		require.NoError(d.T, writer.Wait())
	}
}

func awaitCount(t testing.TB, count func() int, least int) {
	t.Helper()
	harness.Await(t, func() error {
		if n := count(); n < least {
			return fmt.Errorf("%d of %d files are written", n, least)
		}
		return nil
	})
}

func requireSound(t testing.TB, image, fsType string) {
	t.Helper()
	run(t, append(map[string][]string{"ext4": {"e2fsck", "-fn"}, "xfs": {"xfs_repair", "-n", "-f"}}[fsType], image)...)
}

func TestASnapshotUnderARunningWriterHoldsAllThatWasSynced(t *testing.T) {
	onBothKindsOfPool(t, func(t *testing.T, d driver, fsType, size string) {
		dir := d.Mount("m", named("source", "size", size, "fsType", fsType))
		synced, stop := startWriter(d, dir)
		awaitCount(t, synced, 20)
		before := synced()
		d.Text("snapshot", "create", "source", "monday")
		awaitCount(t, synced, synced()+5)
		stop()
		d.Unmount(dir)

		d.OK("provision", named("data", "fromSnapshot", "monday"))
		if fsType == "ext4" {
			requireSound(t, d.image(), fsType) // a frozen xfs still has a log to replay
		}
		restored := d.Mount("m", named("data"))
		for i := 1; i <= before; i++ {
			require.Equal(t, run(t, "seq", strconv.Itoa(i), strconv.Itoa(i+2000)), run(t, "cat", fmt.Sprint(restored, "/", i)))
		}
		require.NoFileExists(t, fmt.Sprint(restored, "/", synced()))
		d.Unmount(restored)
		requireSound(t, d.image(), fsType)
	})
}

func TestClonesOfAnXFSMountBesideIt(t *testing.T) {
	sandbox.Need(t, "mkfs.xfs", "xfs_io")
	d := newDriver(t, imagePool)
	d.Seed("size", "300Mi", "fsType", "xfs")
	d.OK("provision", named("clean", "fromVolume", "data"))

	// A shutdown leaves the log as a power cut would.
	dir := d.Mount("m", named("data"))
	d.Write(dir, "only in the log")
	run(t, "xfs_io", "-x", "-c", "fsync", "-c", "shutdown -f", dir+"/file")
	d.Unmount(dir)
	require.Contains(t, run(t, "xfs_logprint", "-t", d.image()), "<DIRTY>")
	d.OK("provision", named("dirty", "fromVolume", "data"))
	d.Mount("m", named("data"))
	d.OK("provision", named("live", "fromVolume", "data"))

	dirs := []string{dir}
	for name, want := range map[string]string{"clean": "precious", "dirty": "only in the log", "live": "only in the log"} {
		dirs = append(dirs, d.Mount(name, named(name)))
		require.Equal(t, want, d.Read(d.Path(name)))
	}
	d.Unmount(dir)
	d.Mount("m", named("data")) // and the source mounts beside them
	d.Unmount(dirs...)
}

// requireWritable hangs on a frozen filesystem, so it gives up on its writer.
func requireWritable(t testing.TB, dir string) {
	t.Helper()
	writer := exec.Command("touch", dir+"/probe")
	require.NoError(t, writer.Start())
	awaitFile(t, dir+"/probe")
	require.NoError(t, writer.Wait())
	require.NoError(t, os.Remove(dir+"/probe"))
}

func TestAKilledSnapshotThawsAndLeavesNoCopy(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir := d.Mount("m", named("data"))
	for _, step := range []string{"frozen", "copying", "captured", "volume-drafted"} {
		d.KillAt(step, "snapshot", "create", "data", "monday")
		requireWritable(t, dir)
		require.Equal(t, "[]\n", d.Text("snapshot", "ls", "-o", "json"), step)
		d.Fails("NotFound", "provision", named("restored", "fromSnapshot", "monday"))
	}
	d.Text("gc")
	d.Unmount(dir)
	require.Equal(t, []string{"data"}, d.Names())
}

// startStopped returns a call that has stopped itself at a step.
func startStopped(d driver, step string, args ...string) (*exec.Cmd, *strings.Builder) {
	d.T.Helper()
	cmd, output := d.WithFault("stop:"+step).Command(args...), new(strings.Builder)
	cmd.Stdout = output
	require.NoError(d.T, cmd.Start())
	harness.AwaitStopped(d.T, cmd.Process.Pid)
	return cmd, output
}

func TestWritersWaitNoLongerThanTheDeadline(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir := d.Mount("m", named("data"))
	brief := driver{d.With("STOWAGE_POOL=" + d.WriteFile("brief.yaml", "name: local\ntimeout: 5s\n"+imagePool))}
	stuck, reply := startStopped(brief, "frozen", "snapshot", "create", "-o", "json", "data", "monday")
	requireWritable(t, dir)
	require.NoError(t, stuck.Process.Signal(unix.SIGCONT))
	require.Error(t, stuck.Wait())
	require.Contains(t, reply.String(), "kept waiting no longer")
	require.Equal(t, "[]\n", d.Text("snapshot", "ls", "-o", "json"))
	d.Unmount(dir)
}

func TestGCThawsAVolumeWhoseGuardWasKilledToo(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir := d.Mount("m", named("data"))
	stuck, _ := startStopped(d, "frozen", "snapshot", "create", "data", "monday")
	guard, err := strconv.Atoi(harness.Run(t, "pgrep", "-P", strconv.Itoa(stuck.Process.Pid)))
	require.NoError(t, err)
	require.NoError(t, unix.Kill(guard, unix.SIGKILL))
	require.NoError(t, stuck.Process.Kill())
	require.Error(t, stuck.Wait())
	require.Error(t, exec.Command("fsfreeze", "--freeze", dir).Run(), "it is still frozen")
	d.Text("gc")
	requireWritable(t, dir)

	run(t, "fsfreeze", "--freeze", dir)
	require.Contains(t, d.Fails("InUse", "snapshot", "create", "-o", "json", "data", "monday"), "another program")
	run(t, "fsfreeze", "--unfreeze", dir) // which fails unless the refusal left it frozen
	d.Unmount(dir)
}

func (d driver) snapshotImage(name string) string {
	return d.PoolPath("volumes", backends.Key(d.Pool, "snapshot:"+name), "image")
}

func TestACopyHoldsOnlyTheDataInUse(t *testing.T) {
	onBothFilesystems(t, func(t *testing.T, d driver, fsType string, size int64) {
		sandbox.Need(t, "script")
		d.onDisk("1G", "mkfs.ext4")
		dir := d.Mount("m", named("data", "size", itoa(2*size), "fsType", fsType))
		run(t, "sh", "-ec", `cd "$0"; head -c 8M /dev/urandom >kept; head -c 90M /dev/zero >removed; sync -f .; rm removed`, dir)
		if fsType == "xfs" {
			d.Unmount(dir) // it frees a removed file's blocks in the background
		}
		terminal := d.Under("/usr/bin/script", "--quiet", "--return", "/dev/null", "--command")
		terminal.Argv = terminal.Argv[:len(terminal.Argv)-1]
		require.Regexp(t, `\r\[#{30}\] \S+ of \S+.*took snapshot`, terminal.Text(d.Argv[0]+" snapshot create data monday"))
		require.Equal(t, "took snapshot \"tuesday\" of volume \"data\"\n", d.Text("snapshot", "create", "data", "tuesday"), "no bar without a terminal")
		d.Unmount(dir)
		const xfsLog = 64
		require.Less(t, allocated(t, d.snapshotImage("monday")), int64(8+xfsLog+8)*mebibyte)
		require.Greater(t, allocated(t, d.snapshotImage("monday")), int64(8*mebibyte))
	})
}

func TestSnapshotsCountAgainstThePool(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "mkfs.xfs")
	for _, mkfs := range []string{"mkfs.ext4", "mkfs.xfs"} {
		t.Run(mkfs, func(t *testing.T) {
			d := newDriver(t, imagePool)
			d.onDisk("400M", mkfs)
			dir := d.Mount("m", named("data", "size", "100Mi"))
			overwrite := func() { run(t, "dd", "if=/dev/urandom", "of="+dir+"/big", "bs=1M", "count=80", "conv=notrunc,fsync") }
			taken := 0
			for ; ; taken++ {
				overwrite() // the volume always has all that it was promised
				before := d.diskUsed()
				if d.Command("snapshot", "create", "data", strconv.Itoa(taken)).Run() != nil {
					break
				}
				require.Less(t, taken, 3, "more fit than the disk could hold")
				require.Equal(t, mkfs == "mkfs.xfs", d.diskUsed()-before < 8*mebibyte, "a reflink copies nothing")
				if mkfs == "mkfs.xfs" {
					d.Text("snapshot", "create", "data", fmt.Sprint("free-", taken))
				}
			}
			require.Positive(t, taken)
			d.Fails("NoSpace", "snapshot", "create", "-o", "json", "data", "more")
			d.Fails("NoSpace", "provision", named("other", "size", "90Mi"))
			d.Text("snapshot", "rm", "0")
			_ = d.Command("snapshot", "rm", "free-0").Run() // where there is one
			// xfs frees a file's blocks in the background.
			harness.Await(t, func() error { return d.Command("provision", named("other", "size", "80Mi")).Run() })
			d.Unmount(dir)
		})
	}
}

func (d driver) diskUsed() int64 {
	var stat unix.Statfs_t
	require.NoError(d.T, unix.Statfs(d.Root, &stat))
	return int64(stat.Blocks-stat.Bfree) * stat.Frsize
}

func TestWhatCannotBeCopiedIsRefused(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	d.Text("snapshot", "create", "data", "monday")
	require.Regexp(t, `^NAME +VOLUME +SIZE +TAKEN +CLAIM\nmonday +data +16Mi +20\S+Z +-\n$`, d.Text("snapshot", "ls"))
	for _, source := range [][]string{{"fromVolume", "data"}, {"fromSnapshot", "monday"}} {
		d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "inline", append(source, "size", "16Mi")...))
		d.Fails("Invalid", "mount", d.Path("m"), fromPod("shop", "static.pv", source...))
		d.Fails("Invalid", "provision", named("copy", append(source, "size", "8Mi")...))
		d.Fails("Invalid", "provision", named("copy", append(source, "fsType", "xfs")...))
		d.Fails("Invalid", "provision", named("copy", source[0], ""))
		d.Fails("NotFound", "provision", named("copy", source[0], "absent"))
		d.Fails("Conflict", "provision", named("data", source...))
	}
	d.Fails("Invalid", "provision", named("copy", "fromVolume", "data", "fromSnapshot", "monday"))
	d.Fails("NotFound", "provision", named("self", "fromVolume", "self"))
	d.Fails("Invalid", "mount", d.Path("m"), named("snapshot:monday"))
	d.Fails("Conflict", "snapshot", "create", "-o", "json", "data", "monday")
	d.Fails("Invalid", "snapshot", "create", "-o", "json", "data", "../x")
	d.Fails("NotFound", "snapshot", "rm", "-o", "json", "tuesday")
	require.Equal(t, []string{"data"}, d.Names())
	d.Text("snapshot", "rm", "monday")
	require.NoDirExists(t, filepath.Dir(d.snapshotImage("monday")))

	plain := newLoneDriver(t, dirPool)
	plain.Seed()
	require.Contains(t, plain.Fails("Invalid", "snapshot", "create", "-o", "json", "data", "monday"), "copy the files")
}

func TestACopyOfANamespacesVolumeStaysItsOwn(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Unmount(d.Mount("m", fromPod("shop", "data", "size", "16Mi")))
	d.OK("provision", named("copy", "fromVolume", "shop/data"))
	d.Fails("Denied", "mount", d.Path("m"), fromPod("bank", "copy"))
	d.Unmount(d.Mount("m", fromPod("shop", "copy")))
}
