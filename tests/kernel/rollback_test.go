package kernel

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func (d driver) rewrite(options, text string) {
	d.T.Helper()
	d.Write(d.Mount("m", options), text)
	d.Unmount(d.Path("m"))
}

func (d driver) requireContent(options, text string) {
	d.T.Helper()
	require.Equal(d.T, text, d.Read(d.Mount("m", options)))
	d.Unmount(d.Path("m"))
}

// seedOnlyInSnapshot leaves the volume "data" with "recent", and its seed in the snapshot "monday".
func (d driver) seedOnlyInSnapshot(more ...string) {
	d.T.Helper()
	d.Seed(more...)
	d.Text("snapshot", "create", "data", "monday")
	d.rewrite(named("data"), "recent")
}

func (d driver) requireNotRolledBack(content string) {
	d.T.Helper()
	d.RequireNoLeftovers()
	require.NotContains(d.T, d.Text("snapshot", "ls"), "undo")
	d.requireContent(named("data"), content)
}

var rollBack = []string{"snapshot", "rollback", "-o", "json", "monday"}

func TestASnapshotTakenAfterAKilledGrowthCanBeRolledBackTo(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	d.KillAt("image-extended", "expandvolume", named("data"), "", "48Mi", "16Mi")
	d.Text("snapshot", "create", "data", "monday")
	d.Text(rollBack...)
	require.EqualValues(t, 48*mebibyte, d.Describe("data").Size)
	d.RequireSeed()
}

func TestNoSnapshotTakesTheNameOfWhatAKilledRollbackReplaced(t *testing.T) {
	d := newDriver(t, imagePool)
	d.seedOnlyInSnapshot()
	d.OK("provision", named("other", "size", "16Mi"))
	d.KillAt("swapped", rollBack...)
	d.Text("snapshot", "rm", "monday")
	d.Text("snapshot", "create", "other", "monday")
	d.Fails("InUse", rollBack...)
	d.Fails("InUse", "snapshot", "create", "-o", "json", "other", "monday.undo-1")

	d.Text("gc")
	require.Contains(t, d.Text(rollBack...), "monday.undo-2")
	d.Text("snapshot", "rollback", "monday.undo-1")
	d.requireContent(named("data"), "recent")
}

func TestARollbackKeepsWhatTheVolumeIsNowAndCanBeUndone(t *testing.T) {
	onBothKindsOfPool(t, func(t *testing.T, d driver, fsType, size string) {
		d.seedOnlyInSnapshot("size", size, "fsType", fsType)
		d.OK("expandfs", named("data"), "", "", "400Mi", size)
		d.Text("grant", "data", "shop")
		d.Text("bind", "data", "shop/db", "--single-pod")
		entry := filepath.Join(filepath.Dir(d.image()), "volume.json")
		run(t, "sed", "-i", `s/"labels":{/&"future":1,/`, entry)
		before := d.Describe("data")

		require.JSONEq(t, `{"volume": "data", "snapshot": "monday", "kept": "monday.undo-1"}`, d.Text(rollBack...))
		require.Regexp(t, `(?s)"owner": "shop",\s+"claim": "shop/db",\s+"singlePod": true`, d.Text("describe", "-o", "json", "data"))
		require.Contains(t, run(t, "cat", entry), `"future":1`)
		require.Equal(t, before.Size, d.Describe("data").Size)
		require.GreaterOrEqual(t, allocated(t, d.image()), before.Size)
		require.Less(t, allocated(t, d.snapshotImage("monday.undo-1")), before.Size/2, "a snapshot reserves nothing")
		require.Greater(t, capacity(t, d.Mount("m", named("data"))), int64(320*mebibyte))
		d.Unmount(d.Path("m"))
		d.RequireSeed()

		require.Contains(t, d.Text("snapshot", "rollback", "monday.undo-1"), `what it held is now snapshot "monday.undo-2"`)
		d.requireContent(named("data"), "recent")
		requireSound(t, d.image(), fsType)
		require.Regexp(t, `(?m)^monday +data .* -\n(monday.undo-\d +data +400Mi .* shop/db\n){2}`, d.Text("snapshot", "ls"))
	})
}

func TestARollbackMendsADamagedVolume(t *testing.T) {
	d := newDriver(t, imagePool)
	d.seedOnlyInSnapshot()
	for _, damage := range [][]string{{"fallocate", "--zero-range", "--length=1M"}, {"truncate", "--size=1M"}, {"rm"}} {
		run(t, append(damage, d.image())...)
		d.Fails("Conflict", "mount", d.Path("m"), named("data"))
		d.Text(rollBack...)
		d.RequireSeed()
	}
}

func TestAVolumeInUseIsNotRolledBack(t *testing.T) {
	d := newDriver(t, imagePool)
	d.seedOnlyInSnapshot()
	dir := d.Mount("m", named("data"))
	require.Contains(t, d.Fails("InUse", rollBack...), dir)

	// The engine has no record of this mount, as of a container that outlives its pod.
	require.NoError(t, os.Mkdir(d.Path("unrecorded"), 0o755))
	run(t, "mount", "--bind", dir, d.Path("unrecorded"))
	d.Unmount(dir)
	d.Fails("InUse", rollBack...)
	run(t, "umount", d.Path("unrecorded"))

	d.OK("attach", named("data"), "node")
	d.Fails("InUse", rollBack...)
	d.OK("detach", "data", "node")
	d.requireNotRolledBack("recent")
}

func TestAMountDuringARollbackDoesNotWaitAndMakesItFail(t *testing.T) {
	d := newDriver(t, imagePool)
	d.seedOnlyInSnapshot()
	for _, stays := range []bool{true, false} {
		call, reply := startStopped(d, "rollback-drafted", rollBack...)
		dir := d.Mount("m", named("data"))
		d.Write(dir, "meanwhile")
		require.Equal(t, "nothing was released\n", d.Text("gc"))
		require.NotContains(t, d.Doctor(), "warning busy")
		if !stays {
			d.Unmount(dir)
		}
		require.NoError(t, call.Process.Signal(unix.SIGCONT))
		require.Error(t, call.Wait())
		require.Regexp(t, "(?s)InUse.*nothing was rolled back", reply.String())
		d.Unmount(dir)
		d.requireNotRolledBack("meanwhile")
	}
}

func TestAnInterruptedRollbackLeavesNothing(t *testing.T) {
	d := newDriver(t, imagePool)
	d.seedOnlyInSnapshot()
	call, _ := startStopped(d, "captured", rollBack...)
	grant, _ := startStopped(d, "labels-read", "grant", "data", "shop") // its lock keeps the rollback from outrunning the signal
	require.NoError(t, call.Process.Signal(unix.SIGINT))
	require.NoError(t, call.Process.Signal(unix.SIGCONT))
	require.Error(t, call.Wait())
	require.NoError(t, grant.Process.Signal(unix.SIGCONT))
	require.NoError(t, grant.Wait())
	d.requireNotRolledBack("recent")
}

func TestARollbackThatMakesProgressOutlastsThePoolsTimeout(t *testing.T) {
	const timeout, chunks = 3 * time.Second, 20
	d := newDriver(t, imagePool)
	d.onDisk("400M", "mkfs.ext4")
	run(t, "dd", "if=/dev/urandom", "of="+d.Mount("m", named("data", "size", "32Mi"))+"/big", "bs=1M", "count="+itoa(chunks))
	d.Unmount(d.Path("m"))
	d.seedOnlyInSnapshot()
	brief := driver{d.With("STOWAGE_POOL=" + d.WriteFile("brief.yaml", "name: local\ntimeout: "+timeout.String()+"\n"+imagePool))}
	call, _ := startStopped(brief, "copying", rollBack...)
	ended := make(chan error, 1)
	go func() { ended <- call.Wait() }()
	// It stops itself after each chunk.
	for {
		select {
		case err := <-ended:
			require.NoError(t, err)
			d.RequireSeed()
			return
		case <-time.After(timeout * 3 / 2 / chunks):
			_ = call.Process.Signal(unix.SIGCONT)
		}
	}
}

func TestARollbackThatDoesNotFitChangesNothing(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "mkfs.xfs")
	for _, mkfs := range []string{"mkfs.ext4", "mkfs.xfs"} {
		t.Run(mkfs, func(t *testing.T) {
			d := newDriver(t, imagePool)
			d.onDisk("400M", mkfs)
			d.seedOnlyInSnapshot("size", "100Mi")
			d.OK("provision", named("other", "size", "160Mi"))
			d.Fails("NoSpace", rollBack...)
			d.requireNotRolledBack("recent")
			d.OK("delete", named("other"))
			// xfs frees a file's blocks in the background.
			harness.Await(t, func() error { return d.Command(rollBack...).Run() })
			d.RequireSeed()
		})
	}
}

func TestOnlyTheSnapshotsOwnVolumeIsRolledBack(t *testing.T) {
	d := newDriver(t, imagePool)
	d.seedOnlyInSnapshot()
	d.OK("expandfs", named("data"), "", "", "32Mi", "16Mi")
	d.Text("snapshot", "create", "data", "larger")
	d.OK("delete", named("data"))
	require.Contains(t, d.Fails("NotFound", rollBack...), `"fromSnapshot": "monday"`)
	d.Fails("NotFound", "snapshot", "rollback", "-o", "json", "mistyped")

	d.rewrite(named("data", "size", "16Mi"), "another's")
	require.Contains(t, d.Fails("Conflict", rollBack...), "earlier volume")
	run(t, "sh", "-c", `sed -i 's/"lineage":"[^"]*",\?//; s/,}/}/' "$0"/*/volume.json`, d.PoolPath("volumes")) // as the first release wrote them
	require.Contains(t, d.Fails("Conflict", rollBack...), "earlier volume")
	d.requireNotRolledBack("another's")

	d.OK("delete", named("data"))
	d.OK("provision", named("data", "fromSnapshot", "monday"))
	d.rewrite(named("data"), "recent")
	require.Contains(t, d.Fails("Conflict", "snapshot", "rollback", "-o", "json", "larger"), "grow the volume")
	d.Text(rollBack...)
	d.RequireSeed()
}
