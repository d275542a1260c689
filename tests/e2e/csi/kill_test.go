//go:build e2e

package csi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// killer kills the server, as the end of its container would, at the moment that the file "moment"
// names: before the driver begins, at one of the driver's checkpoints, or after the driver has finished.
const killer = `[ -e moment ] || exec $REAL "$@"
moment=$(cat moment); rm moment
case $moment in
before) ;;
after) $REAL "$@" >/dev/null || exit ;;
*) STOWAGE_FAULT=kill:$moment $REAL-faults "$@"; [ $? = 137 ] || exit ;;
esac
kill -KILL $PPID`

// rpc is one call, on a volume that holds data. Its caller makes it again after the kill, and then undoes it.
type rpc struct {
	// checkpoints are those that it passes on an image pool.
	checkpoints   []string
	prepare, undo func(volume)
	call          func(volume) error
}

func rpcs() map[string]rpc {
	nothing := func(volume) {}
	start, stop := func(v volume) { v.startPod("a") }, func(v volume) { v.stopPod("a") }
	readAndStop := func(v volume) {
		v.startPod("a")
		require.Equal(v.T, "precious", v.read("a"))
		v.stopPod("a")
	}
	other := func(v volume) volume {
		v.id = "other." + v.Pool
		return v
	}
	createOther := func(v volume, source *spec.VolumeContentSource) error {
		return errorOf(v.CreateVolume(v.ctx, creation("other", v.capability, source)))
	}
	removeOther := func(v volume) { v.must(other(v).remove()) }
	checkCopy := func(v volume) {
		require.Equal(v.T, "precious", other(v).content())
		removeOther(v)
	}
	snapshot := func(v volume) { v.must(v.snapshot("copy")) }
	attach := func(v volume) error {
		return errorOf(v.ControllerPublishVolume(v.ctx, &spec.ControllerPublishVolumeRequest{VolumeId: v.id, NodeId: node, VolumeCapability: v.capability}))
	}
	detach := func(v volume) error {
		return errorOf(v.ControllerUnpublishVolume(v.ctx, &spec.ControllerUnpublishVolumeRequest{VolumeId: v.id, NodeId: node}))
	}
	// Each growth is to a new size.
	var wanted int64
	raise := func(v volume) { wanted = v.Describe(v.id).Size + 4*mib }
	checkGrown := func(v volume) {
		require.Equal(v.T, wanted, v.Describe(v.id).Size)
		readAndStop(v)
		require.False(v.T, v.Describe(v.id).Growing)
	}
	return map[string]rpc{
		"CreateVolume": {[]string{"volume-drafted"}, nothing, removeOther, func(v volume) error { return createOther(v, nil) }},
		"CloneVolume": {[]string{"captured", "volume-drafted"}, start, func(v volume) { checkCopy(v); stop(v) },
			func(v volume) error { return createOther(v, fromVolume(v.id)) }},
		"RestoreSnapshot": {[]string{"volume-drafted"}, snapshot, func(v volume) { checkCopy(v); v.must(v.removeSnapshot("copy")) },
			func(v volume) error { return createOther(v, fromSnapshot("copy")) }},
		"DeleteVolume": {[]string{"volume-withdrawn"}, func(v volume) { v.must(createOther(v, nil)) }, nothing, func(v volume) error { return other(v).remove() }},
		"CreateSnapshot": {[]string{"captured", "volume-drafted"}, start, func(v volume) {
			v.must(v.write("a", "precious")) // which would wait if it were still frozen
			stop(v)
			v.must(createOther(v, fromSnapshot("copy")))
			checkCopy(v)
			v.must(v.removeSnapshot("copy"))
		}, func(v volume) error { return v.snapshot("copy") }},
		"DeleteSnapshot":            {[]string{"volume-withdrawn"}, snapshot, nothing, func(v volume) error { return v.removeSnapshot("copy") }},
		"ControllerPublishVolume":   {[]string{"loop-configured"}, nothing, func(v volume) { readAndStop(v); v.must(detach(v)) }, attach},
		"ControllerUnpublishVolume": {nil, func(v volume) { v.must(attach(v)) }, nothing, detach},
		"ControllerExpandVolume":    {[]string{"image-extended"}, raise, checkGrown, func(v volume) error { return errorOf(v.growStorage(wanted)) }},
		"NodeExpandVolume":          {[]string{"image-extended"}, func(v volume) { start(v); raise(v) }, checkGrown, func(v volume) error { return v.growAt("a", wanted) }},
		"NodeStageVolume":           {[]string{"recorded", "loop-configured", "opened", "staged"}, nothing, readAndStop, volume.stage},
		"NodePublishVolume":         {[]string{"recorded", "opened"}, func(v volume) { v.must(v.stage()) }, readAndStop, func(v volume) error { return v.publish("a") }},
		"NodeUnpublishVolume":       {nil, start, func(v volume) { v.must(v.unstage()) }, func(v volume) error { return v.unpublish("a") }},
		"NodeUnstageVolume":         {nil, func(v volume) { v.must(v.stage()) }, nothing, volume.unstage},
	}
}

func TestAKillInAnyCallLosesAndLeaksNothing(t *testing.T) {
	t.Parallel()
	for mode, capability := range map[string]*spec.VolumeCapability{"filesystem": filesystem(""), "block": device()} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "kill", imagePool+"attach: controller\nsettings: {thin: true}\n", killer)
			for name, c := range rpcs() {
				if capability.GetBlock() != nil && name == "NodeStageVolume" {
					continue // it runs no driver
				}
				v := r.create("data", capability)
				if name == "NodeExpandVolume" && !v.isDevice() {
					r.must(v.remove())
					v = r.create("data", filesystem("xfs")) // not every host lets a mounted ext4 grow
				}
				v.startPod("a")
				r.must(v.write("a", "precious"))
				v.stopPod("a")
				for _, moment := range slices.Concat([]string{"before"}, c.checkpoints, []string{"after"}) {
					t.Logf("%s, killed at %q", name, moment)
					v.survive(c, moment)
				}
				require.Equal(t, "precious", v.content())
				r.must(v.remove())
			}
		})
	}
}

func (v volume) survive(c rpc, moment string) {
	c.prepare(v)
	v.killAt(moment, func() error { return c.call(v) })
	v.must(c.call(v))
	c.undo(v)
	require.Empty(v.T, sandbox.Mounts(v.T, v.Dir))
	v.RequireNoLeftovers()
	require.Equal(v.T, []string{v.id}, v.Names())
	require.JSONEq(v.T, "[]", v.Text("snapshot", "ls", "-o", "json"))
}

// killAt returns with a new server.
func (r *rig) killAt(moment string, call func() error) {
	r.T.Helper()
	r.must(os.WriteFile(r.Path("moment"), []byte(moment), 0o600))
	require.NotContains(r.T, r.refused(codes.Unavailable, call()), "the driver gave no", "the call never reached %q", moment)
	r.server.AwaitExit()
	r.start()
}

func TestPodsKeepTheirMountsAndAnAbandonedOneIsUndone(t *testing.T) {
	t.Parallel()
	for mode, c := range map[string]struct {
		pool       func(*testing.T) string
		capability *spec.VolumeCapability
	}{
		"image": {func(*testing.T) string { return imagePool }, filesystem("")},
		"block": {func(*testing.T) string { return imagePool }, device()},
		"dir":   {func(*testing.T) string { return dirPool }, filesystem("")},
		"rbd":   {cephPool, filesystem("")},
	} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "abandoned", c.pool(t), killer)
			v := r.create("data", c.capability)
			v.startPod("running")
			for _, moment := range []string{"recorded", "opened", "after"} {
				r.killAt(moment, func() error { return v.publish("deleted") })
				r.must(v.unpublish("deleted"))
				require.Empty(t, sandbox.Mounts(t, v.target("deleted")))
				r.must(v.write("running", moment))
			}
			r.server.Kill(t)
			r.must(v.write("running", "with no server"))
			r.start()
			v.stopPod("running")
			require.Equal(t, "with no server", v.content())
			r.must(v.remove())
		})
	}
}

// recordPid leaves the pid of each driver in the file "pid".
const recordPid = `echo $$ >pid.new; mv pid.new pid; exec $REAL "$@"`

// whileLocked runs a function while another call has the volume's lock.
func (v volume) whileLocked(run func()) {
	holder := v.WithFault("stop:recorded").Command("mount", v.Path("holder"), harness.Named(v.id))
	v.must(holder.Start())
	harness.AwaitStopped(v.T, holder.Process.Pid)
	v.must(os.Remove(v.Path("pid")))
	run()
	v.must(holder.Process.Signal(unix.SIGCONT))
	v.must(holder.Wait())
	v.Unmount(v.Path("holder"))
}

// awaitDriver returns a function that waits for the end of the driver that the server has just started.
func (r *rig) awaitDriver() (awaitEnd func()) {
	var pid string
	harness.Await(r.T, func() (err error) {
		pid, err = harness.Try(exec.Command("cat", r.Path("pid")))
		return err
	})
	number, err := strconv.Atoi(pid)
	r.must(err)
	return func() {
		harness.Await(r.T, func() error {
			if errors.Is(unix.Kill(number, 0), unix.ESRCH) {
				return nil
			}
			return fmt.Errorf("the driver, process %d, still runs", number)
		})
	}
}

func TestAWaitingMountEndsWithItsCallerOrItsServer(t *testing.T) {
	t.Parallel()
	r := newRig(t, "waiting", imagePool+"timeout: 10m\n", recordPid)
	v := r.create("data", filesystem(""))
	for _, killsServer := range []bool{false, true} {
		v.whileLocked(func() {
			ctx, cancel := context.WithCancel(r.ctx)
			defer cancel()
			request, ended := v.publication("a"), make(chan error)
			go func() { ended <- errorOf(r.NodePublishVolume(ctx, request)) }()
			awaitEnd := r.awaitDriver()
			if killsServer {
				r.server.Kill(t)
			} else {
				cancel()
			}
			require.Error(t, <-ended)
			awaitEnd()
		})
		require.Empty(t, sandbox.Mounts(t, r.Dir))
	}
	r.start()
}

func TestACopyOutlastsItsCaller(t *testing.T) {
	t.Parallel()
	r := newRig(t, "patient", imagePool, recordPid)
	v := r.create("data", filesystem(""))
	var awaitEnd func()
	v.whileLocked(func() {
		ctx, cancel := context.WithCancel(r.ctx)
		ended := make(chan error)
		go func() {
			ended <- errorOf(r.CreateSnapshot(ctx, &spec.CreateSnapshotRequest{Name: "copy", SourceVolumeId: v.id}))
		}()
		awaitEnd = r.awaitDriver()
		cancel()
		r.refused(codes.Canceled, <-ended)
		r.must(errorOf(r.Probe(r.ctx, &spec.ProbeRequest{}))) // by now the server has heard of it
	})
	awaitEnd()
	require.Contains(t, r.Text("snapshot", "ls"), "copy")
}
