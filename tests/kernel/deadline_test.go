package kernel

import (
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
)

// freeze lasts until its result is called, or the test ends.
func freeze(t testing.TB, dir string) (thaw func()) {
	run(t, "fsfreeze", "--freeze", dir)
	thaw = func() { _ = exec.Command("fsfreeze", "--unfreeze", dir).Run() }
	t.Cleanup(thaw)
	return thaw
}

// Nothing here is timed: the disk is thawed only once every call has ended.
func TestEveryCallEndsThoughThePoolsDiskIsFrozen(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.onDisk("256M", "mkfs.ext4")
		d.Seed()
		d.OK("provision", named("idle", "size", "4Mi"))
		dir := d.Mount("m", named("data"))
		// A call leaves its stuck worker behind, which shares this lock until it has made its last write and exited.
		workers := d.Path("workers")
		brief := d.withTimeout("1s").Under("/usr/bin/flock", "--shared", workers)
		thaw := freeze(t, d.Root)

		d.OK("init")
		var calls sync.WaitGroup
		for _, args := range [][]string{
			{"provision", named("new", "size", "4Mi")}, {"mount", d.Path("other"), named("idle")}, {"delete", named("idle")},
			{"expandfs", named("idle"), "", "", "8Mi", "4Mi"}, {"grant", "idle", "shop", "-ojson"}, {"install", "--plugin-dir", d.Path("plugins"), "-ojson"},
		} {
			calls.Go(func() { assert.Equal(t, "Unavailable", brief.Call(args...).Code, args) })
		}
		for _, args := range [][]string{{"unmount", dir}, {"gc"}, {"ls"}} {
			calls.Go(func() { _, _ = brief.Command(args...).CombinedOutput() })
		}
		require.Contains(t, d.Doctor(), "fault disk")
		calls.Wait()

		thaw()
		run(t, "flock", workers, "true")
		d.Unmount(dir)
		harness.Await(t, func() error { return d.Command("gc").Run() })
		d.RequireSeed()
	})
}

func TestACallEndsThoughTheDiskFreezesUnderIt(t *testing.T) {
	d := newDriver(t, imagePool)
	d.onDisk("256M", "mkfs.ext4")
	t.Cleanup(func() { _ = exec.Command("fsfreeze", "--unfreeze", d.Root).Run() })
	options := named("data", "size", "16Mi")
	freezing := d.withTimeout("5s").WithTool("mkfs.ext4", `$REAL "$@" && fsfreeze --freeze `+d.Root)
	require.Contains(t, freezing.Fails("Unavailable", "provision", options), "stuck")
	run(t, "fsfreeze", "--unfreeze", d.Root)
	d.OK("provision", options)
}

func TestASignalToTheDriverReachesItsWorker(t *testing.T) {
	d := newDriver(t, imagePool)
	for signal, reply := range map[unix.Signal]string{unix.SIGTERM: "interrupted", unix.SIGINT: "interrupted", unix.SIGKILL: "^$"} {
		started := d.Path("started-" + signal.String())
		var output strings.Builder
		call := d.WithTool("mkfs.ext4", `: >"`+started+`"; while kill -0 $PPID; do sleep 0.05; done`).Command("provision", named("data", "size", "4Mi"))
		call.Stdout = &output // so Wait returns only once the worker has ended too
		require.NoError(t, call.Start())
		awaitFile(t, started)
		require.NoError(t, call.Process.Signal(signal))
		require.Error(t, call.Wait())
		require.Regexp(t, reply, output.String())
		d.Text("gc")
		require.Empty(t, d.Volumes())
	}
	d.Under("/usr/bin/env", "--ignore-signal=CHLD").OK("provision", named("data", "size", "4Mi"))
}
