package kernel

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/sandbox"
)

func TestReadersLeaveTheSourceAlone(t *testing.T) {
	onBothFilesystems(t, func(t *testing.T, d driver, fsType string, size int64) {
		d.Seed("size", itoa(size), "fsType", fsType)
		d.OK("expandvolume", named("data"), "", itoa(size+16*mebibyte), "0")
		if fsType == "ext4" {
			run(t, "debugfs", "-w", "-R", "ssv state 3", d.image())
		}
		before := digest(t, d.image())
		d.Text("snapshot", "create", "data", "idle")
		d.OK("provision", named("clone", "fromVolume", "data"))
		first, second := d.Mount("1", named("data", "readOnly", "true")), d.Mount("2", named("data", "readOnly", "true", "size", "1Gi"))
		require.Equal(t, "precious", d.Read(first))
		d.Text("snapshot", "create", "data", "mounted")
		d.Unmount(first, second)
		require.Equal(t, before, digest(t, d.image()))

		clone := d.Mount("clone", named("clone"))
		require.Equal(t, "precious", d.Read(clone), "the copy is repaired and grown instead")
		d.Unmount(clone)
	})
}

func TestAWriterJoinsReadersAndAReaderReplaysAJournal(t *testing.T) {
	onBothFilesystems(t, func(t *testing.T, d driver, fsType string, size int64) {
		d.Seed("size", itoa(size), "fsType", fsType)
		device := d.OK("attach", named("data"), "node").Device
		reader := d.Mount("reader", named("data", "readOnly", "true"))
		writer := d.Mount("writer", named("data"))
		d.Write(writer, "only in the journal")
		require.ErrorIs(t, os.Remove(reader+"/file"), unix.EROFS)
		run(t, "sync", writer+"/file")
		shutDown(t, writer)
		d.Unmount(writer, reader)

		require.Equal(t, "only in the journal", d.Read(d.Mount("reader", named("data", "readOnly", "true"))))
		d.Unmount(reader)
		d.Unmount(d.Mount("reader", named("data", "readOnly", "true")))
		require.Equal(t, "0\n", run(t, "blockdev", "--getro", device))
		d.OK("detach", "data", "node")
	})
}

func TestACopyDoesNotTrustTheFreeBlockMap(t *testing.T) {
	d := newDriver(t, imagePool)
	d.onDisk("256M", "mkfs.ext4")
	dir := d.Mount("m", named("data", "size", "32Mi"))
	want := run(t, "sh", "-c", `head -c 8M /dev/urandom | tee "$0/big" | md5sum`, dir)
	d.Unmount(dir)
	block := strings.TrimSpace(run(t, "sh", "-c", `debugfs -R "bmap /big 256" "$0" 2>/dev/null`, d.image()))
	run(t, "debugfs", "-w", "-R", "freeb "+block+" 1024", d.image())
	d.Text("snapshot", "create", "data", "idle")
	d.Mount("m", named("data"))
	d.Text("snapshot", "create", "data", "mounted")
	d.Unmount(dir)
	for _, name := range []string{"idle", "mounted"} {
		require.Equal(t, want, run(t, "sh", "-c", `debugfs -c -R "cat /big" "$0" 2>/dev/null | md5sum`, d.snapshotImage(name)))
	}
}

func TestAVolumeWithNoSuperblockCanStillBeCopied(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	run(t, "dd", "if=/dev/zero", "of="+d.image(), "bs=1k", "count=2", "conv=notrunc")
	d.Text("snapshot", "create", "data", "before-repair")
	require.Equal(t, digest(t, d.image()), digest(t, d.snapshotImage("before-repair")))
}

func TestAnImageThatWasCutShortWaitsForAPerson(t *testing.T) {
	d := newPatient(t, imagePool)
	d.Text("snapshot", "create", "data", "monday")
	for _, image := range []string{d.image(), d.snapshotImage("monday")} {
		require.NoError(t, os.Truncate(image, 12*mebibyte))
	}
	for _, args := range [][]string{
		{"mount", d.Path("m"), named("data")}, {"mount", d.Path("m"), named("data", "readOnly", "true")}, {"attach", named("data"), "node"},
		{"expandvolume", named("data"), "", "32Mi", "16Mi"}, {"provision", named("copy", "fromVolume", "data")}, {"provision", named("copy", "fromSnapshot", "monday")},
	} {
		require.Contains(t, d.Fails("Conflict", args...), "cut short")
	}
	require.Equal(t, []string{"fault volumes", "fault volumes"}, d.Doctor("--fix"))
	require.Equal(t, "12582912\n", run(t, "stat", "-c%s", d.image()))
	require.NoError(t, os.Truncate(d.image(), 16*mebibyte))
	d.RequireSeed()
}

// slowed makes each read or write of a file's data take a tenth of a second.
func (d driver) slowed(call string) driver {
	sandbox.Need(d.T, "strace")
	return driver{d.Under("/usr/bin/strace", "-f", "--seccomp-bpf", "-o", "/dev/null", "-e", "trace="+call, "-e", "inject="+call+":delay_enter=100000")}
}

func (d driver) withTimeout(timeout string) driver {
	return driver{d.With("STOWAGE_POOL=" + d.WriteFile(timeout+".yaml", run(d.T, "cat", d.Path("pool.yaml"))+"\ntimeout: "+timeout))}
}

func TestACopyThatCannotEndInTimeFreezesNothing(t *testing.T) {
	d := newDriver(t, imagePool)
	d.onDisk("600M", "mkfs.ext4")
	dir := d.Mount("m", named("data", "size", "200Mi"))
	run(t, "dd", "if=/dev/urandom", "of="+dir+"/big", "bs=1M", "count=150")
	// The hook would kill a call that got as far as the freeze.
	neverFreezes := driver{d.WithFault("kill:frozen")}
	snapshot := []string{"snapshot", "create", "data", "monday", "-ojson"}
	require.Contains(t, neverFreezes.withTimeout("3s").slowed("pwrite64").Fails("Invalid", snapshot...), "raise timeout")
	require.Contains(t, neverFreezes.withTimeout("12s").slowed("pread64").Fails("Invalid", snapshot...), "raise timeout")
	require.Equal(t, "[]\n", d.Text("snapshot", "ls", "-ojson"))
	d.Unmount(dir)
}

func TestWritersRunOnDuringTheFirstPassAndTheCopyHasWhatTheyWrote(t *testing.T) {
	d := newDriver(t, thinPool)
	d.onDisk("256M", "mkfs.ext4")
	dir := d.Mount("m", named("data", "size", "64Mi"))
	const rewrite = `cd "$0"; for f in "$@"; do head -c 6M /dev/urandom | dd of=$f conv=notrunc,fsync status=none; done`
	run(t, "sh", "-ec", rewrite, dir, "kept", "changed", "removed")
	copying, _ := startStopped(d, "copied-once", "snapshot", "create", "data", "monday")
	run(t, "sh", "-ec", rewrite+"; rm removed; sync -f .; fstrim .", dir, "changed", "added")
	want := run(t, "sh", "-c", `cd "$0"; md5sum *`, dir)
	require.NoError(t, copying.Process.Signal(unix.SIGCONT))
	require.NoError(t, copying.Wait())
	d.Unmount(dir)
	requireSound(t, d.snapshotImage("monday"), "ext4")
	d.OK("provision", named("restored", "fromSnapshot", "monday"))
	require.Equal(t, want, run(t, "sh", "-c", `cd "$0"; md5sum *`, d.Mount("m", named("restored"))))
	d.Unmount(dir)
}

// shutDown stops a filesystem as the kernel does after an I/O error. Its journal is flushed first.
func shutDown(t testing.TB, dir string) {
	t.Helper()
	sandbox.Need(t, "xfs_io")
	run(t, "xfs_io", "-x", "-c", "shutdown -f", dir)
	require.Error(t, exec.Command("touch", dir+"/probe").Run())
}

func TestADeviceIsNeverLeftReadOnlyForItsNextUser(t *testing.T) {
	sandbox.Need(t, "mkfs.xfs")
	d := newDriver(t, imagePool)
	d.Seed("size", "300Mi", "fsType", "xfs")
	require.NoError(t, unix.Unmount(d.Mount("m", named("data", "readOnly", "true")), 0))
	devices := sandbox.LoopDevices(d.Root)
	require.Len(t, devices, 1, "it stays the volume's while it is read-only")
	require.Equal(t, "1\n", run(t, "blockdev", "--getro", devices[0]))
	d.Text("gc")
	require.NoFileExists(t, devices[0])
}
