package kernel

import (
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// fileIn returns what Write had put in an exported volume.
func (d driver) fileIn(archive string) string { return d.shell("tar -xOf " + archive + " ./file") }

// stalledExport has begun to write to a pipe that nobody reads. The volume "data" must hold a few MiB.
func (d driver) stalledExport(more ...string) (*exec.Cmd, io.ReadCloser) {
	cmd := d.Command(append([]string{"export", "data", "-"}, more...)...)
	pipe, err := cmd.StdoutPipe()
	require.NoError(d.T, err)
	require.NoError(d.T, cmd.Start())
	_, err = io.ReadFull(pipe, make([]byte, 1))
	require.NoError(d.T, err)
	return cmd, pipe
}

// stalledImport is waiting for the rest of its archive.
func (d driver) stalledImport(name string) (cmd *exec.Cmd, finish func() error) {
	d.shell("mkdir -p tree; head -c 3M /dev/zero >tree/big; echo -n new >tree/file; tar -C tree -cf tree.tar .")
	archive := run(d.T, "cat", d.Path("tree.tar"))
	cmd = d.Command("import", name, "-", "--size", "16Mi")
	pipe, err := cmd.StdinPipe()
	require.NoError(d.T, err)
	require.NoError(d.T, cmd.Start())
	_, err = io.WriteString(pipe, archive[:2*mebibyte])
	require.NoError(d.T, err)
	return cmd, func() error {
		_, _ = io.WriteString(pipe, archive[2*mebibyte:]) // Wait tells of a failure
		_ = pipe.Close()
		return cmd.Wait()
	}
}

func (d driver) seedLarge() {
	d.Seed()
	run(d.T, "dd", "if=/dev/urandom", "of="+d.Mount("m", named("data"))+"/big", "bs=1M", "count=4")
	d.Unmount(d.Path("m"))
}

func TestExportWritesNothingToItsSourceAndReadsSnapshots(t *testing.T) {
	d := newDriver(t, imagePool)
	dir := d.Mount("m", named("data", "size", "16Mi"))
	d.Write(dir, "in the journal")
	run(t, "sync", dir+"/file", dir)
	run(t, "cp", d.image(), d.Path("crashed"))
	d.Unmount(dir)
	run(t, "cp", d.Path("crashed"), d.image())
	require.Contains(t, run(t, "dumpe2fs", "-h", d.image()), "needs_recovery")
	d.Text("export", "data", "data.tar")
	require.Equal(t, "in the journal", d.fileIn("data.tar"))
	require.Equal(t, digest(t, d.Path("crashed")), digest(t, d.image()))

	d.Text("snapshot", "create", "data", "monday")
	d.Text("rm", "data")
	d.Text("export", "snapshot:monday", "monday.tgz")
	require.Equal(t, "in the journal", d.fileIn("monday.tgz"))
	d.Fails("Invalid", "export", "snapshot:monday", "x.tar", "--live", "-o", "json")
	d.Text("snapshot", "rm", "monday")
	d.requireOnly()
}

func TestPodsStartAndStopWhileACopyIsMade(t *testing.T) {
	d := newDriver(t, imagePool)
	d.onDisk("256M", "mkfs.ext4") // which has no reflinks
	d.Seed()
	for _, step := range []string{"copied-idle", "copied-once"} {
		if step == "copied-once" {
			d.Mount("first", named("data"))
		}
		export, _ := startStopped(d, step, "export", "data", "data.tar")
		d.Write(d.Mount("m", named("data")), step)
		d.Unmount(d.Path("m"), d.Path("first"))
		require.Contains(t, d.Text("gc"), "nothing was released")
		require.NoError(t, export.Process.Signal(unix.SIGCONT))
		require.NoError(t, export.Wait())
		require.Equal(t, step, d.fileIn("data.tar"), "what was copied before the pod came is not trusted")
		d.requireOnly("data")
	}
}

func TestAPoolWithNoRoomForACopyIsExportedLive(t *testing.T) {
	d := newDriver(t, imagePool)
	d.onDisk("64M", "mkfs.ext4")
	dir := d.Mount("m", named("data", "size", "40Mi"))
	d.Write(dir, "precious")
	d.Text("export", "data", "data.tar") // the copy takes only the space of the data
	run(t, "dd", "if=/dev/urandom", "of="+dir+"/big", "bs=1M", "count=28")
	d.Write(dir, "later")
	require.Contains(t, d.Fails("NoSpace", "export", "data", "data.tar", "-o", "json"), "--live")
	require.Equal(t, "precious", d.fileIn("data.tar"), "a failure leaves the older file")
	require.Contains(t, d.Text("export", "data", "data.tar", "--live", "-o", "json"), `"live": true`)
	require.Equal(t, "later", d.fileIn("data.tar"))
	d.Unmount(dir)
	d.requireOnly("data")
}

func TestALiveVolumeServesPodsAndIsNotDeletedWhileItIsRead(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.seedLarge()
		export, pipe := d.stalledExport("--live")
		d.OK("mountdevice", d.Path("staged"), "", named("data"))
		d.Write(d.Mount("m", named("data")), "precious")
		d.Unmount(d.Path("m"))
		d.OK("unmountdevice", d.Path("staged"))
		require.Contains(t, d.Fails("InUse", "delete", named("data")), "being exported")
		require.Contains(t, d.Text("gc"), "nothing was released")
		_, err := io.Copy(io.Discard, pipe)
		require.NoError(t, err)
		require.NoError(t, export.Wait())
		d.requireOnly("data")
	})
}

func TestAnEphemeralVolumeEndsThoughItWasBeingRead(t *testing.T) {
	d := newDriver(t, dirPool)
	dir := d.Mount("pods/uid/volumes/stowage~local/scratch", fromPod("shop", "scratch", "size", "4Mi", "ephemeral", "true", "kubernetes.io/pod.uid", "uid"))
	export, _ := startStopped(d, "readable", "export", "shop/scratch/uid", "data.tar")
	d.Unmount(dir)
	require.NoError(t, os.RemoveAll(d.Path("pods/uid")))
	require.NoError(t, export.Process.Signal(unix.SIGCONT))
	require.NoError(t, export.Wait())
	d.requireOnly()
}

func TestAVolumeIsHiddenUntilItsImportEnds(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		_, finish := d.stalledImport("data")
		require.Empty(t, d.Names())
		for _, args := range [][]string{
			{"mount", d.Path("m"), named("data", "size", "16Mi")}, {"provision", named("data", "size", "16Mi")}, {"delete", named("data")},
			{"expandvolume", named("data"), "", "32Mi", "16Mi"}, {"import", "data", "tree", "-o", "json"}, {"export", "data", "x.tar", "-o", "json"},
		} {
			d.Fails("InUse", args...)
		}
		require.NotEqual(t, "Success", d.Call("provision", named("clone", "fromVolume", "data")).Status)
		require.Contains(t, d.Text("gc"), "nothing was released")
		require.NoError(t, finish())
		require.Equal(t, "new", d.Read(d.Mount("m", named("data"))))
		d.Unmount(d.Path("m"))
		d.Fails("Conflict", "import", "data", "tree", "-o", "json")
		d.requireOnly("data")
	})
}

func TestAnInterruptionLeavesNothingAndAKillIsClearedUp(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.seedLarge()
		export, _ := d.stalledExport()
		imp, _ := d.stalledImport("other")
		for _, cmd := range []*exec.Cmd{export, imp} {
			require.NoError(t, cmd.Process.Signal(unix.SIGINT))
			require.EqualError(t, cmd.Wait(), "exit status 1")
		}
		d.requireOnly("data")

		export, pipe := d.stalledExport()
		require.NoError(t, pipe.Close())
		require.EqualError(t, export.Wait(), "exit status 1")
		d.requireOnly("data")

		d.KillAt("readable", "export", "data", "data.tar")
		require.NoFileExists(t, d.Path("data.tar"))
		require.Contains(t, d.Text("gc"), "released the leftovers")
		d.requireOnly("data")

		d.KillAt("filled", "import", "other", "tree")
		require.Subset(t, d.Doctor(), []string{"warning debris"})
		d.Fails("InUse", "mount", d.Path("m"), named("other"))
		d.Text("gc")
		d.requireOnly("data")
	})
}

func TestImportGivesAVolumeItsOwnerAndKeepsToTheInlineBounds(t *testing.T) {
	d := newDriver(t, imagePool+"inline: {namespaces: [shop], maxSize: 32Mi}\n")
	d.WriteFile("tree/file", "precious")
	for code, calls := range map[string][][]string{
		"Denied": {{"bank/cache", "tree", "--size", "16Mi"}, {"shop/cache", "tree", "--size", "64Mi"}},
		"Invalid": {
			{"shop/cache", "tree", "--namespace", "bank"}, {"shop/a.b", "tree"}, {"shop/a/b", "tree"}, {"snapshot:a", "tree"}, {"data", "missing"}, {"data", "."},
			{"data", "tree", "--size", "10"}, {"data", "tree", "--fs-type", "ntfs"}, {"data", "tree", "--claim", "orders"}, {"data", "tree", "--namespace", "Shop"},
		},
	} {
		for _, args := range calls {
			d.importFails(code, args...)
		}
	}
	d.Text("import", "shop/cache", "tree", "--size", "16Mi")
	d.Text("import", "owned", "tree", "--namespace", "shop", "--claim", "shop/orders")
	d.Text("import", "unowned", "tree")
	require.Equal(t, "shop/orders", d.Describe("owned").Claim)
	d.Fails("Denied", "mount", d.Path("m"), fromPod("bank", "owned"))
	d.Fails("Denied", "mount", d.Path("m"), fromPod("bank", "unowned"))
	for _, options := range []string{fromPod("shop", "cache", "size", "16Mi"), fromPod("shop", "owned")} {
		require.Equal(t, "precious", d.Read(d.Mount("m", options)))
		d.Unmount(d.Path("m"))
	}
}

func TestOnlyTheTarGoesToStandardOutputAndProgressOnlyToATerminal(t *testing.T) {
	d := newDriver(t, imagePool)
	sandbox.Need(t, "script")
	d.seedLarge()
	said := d.shell(`stowage export data a.tar >/dev/null; stowage export data - -o json >b.tar; stowage export data /dev/stdout >c.tar
		cmp a.tar b.tar; cmp a.tar c.tar; ! stowage export missing - -o json >d.tar; test ! -s d.tar`)
	require.Regexp(t, `(?s)"entries": 3.*exported "data".*NotFound`, said)
	require.NotContains(t, said, "\r")
	require.Equal(t, "600\n", run(t, "stat", "-c%a", d.Path("a.tar")))
	for _, name := range []string{"a.tar.xz", "missing/a.tar", ".", ""} {
		d.Fails("Invalid", "export", "data", name, "-o", "json")
	}
	for _, command := range []string{"export data a.tar", "import other a.tar"} {
		require.Regexp(t, `\r\[#* *\] \S+ of `, d.shell(`script -qec "$0 `+command+`" /dev/null`))
	}
	require.Contains(t, d.shell(`! script -qec "$0 export data -" /dev/null`), "not for a terminal")
}

func TestTheLiteBuildIsSmallAndHasGzipButNoZstd(t *testing.T) {
	full := newDriver(t, dirPool)
	lite := full
	lite.Argv = []string{harness.Program("stowage-lite")}
	info, err := os.Stat(lite.Argv[0])
	require.NoError(t, err)
	require.Less(t, info.Size(), int64(8_500_000))

	full.Seed()
	full.Text("export", "data", "data.tar.zst")
	for _, args := range []string{"export data x.tar.zst", "import other data.tar.zst"} {
		require.Contains(t, lite.Fails("Invalid", append(strings.Fields(args), "-o", "json")...), "lite build has no zstd")
	}
	lite.Text("export", "data", "data.tar.gz")
	lite.Text("import", "other", "data.tar.gz")
	require.Equal(t, "precious", lite.Read(lite.Mount("m", named("other"))))
	lite.Unmount(lite.Path("m"))
}
