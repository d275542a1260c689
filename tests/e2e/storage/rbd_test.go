//go:build e2e

package storage

import (
	"encoding/base64"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

// cephPool maps through FUSE, which any host's kernel has.
func cephPool(t *testing.T) string {
	ceph := servers.GetCeph(t)
	return ceph.Pool("mapper: fuse, keyFile: " + ceph.KeyFile)
}

// fuseDaemon returns the pid of the tool that serves a mount below the driver's root.
func fuseDaemon(d harness.Driver, tool string) int {
	d.T.Helper()
	pid, err := strconv.Atoi(harness.Run(d.T, "pgrep", "-f", "^[^ ]*/"+tool+" .* "+d.Root+"/[^.]*$"))
	require.NoError(d.T, err)
	return pid
}

// stopDaemon stops an rbd-fuse, and kills it when the test ends, so that a failed test leaves no device that hangs
// whoever reads it.
func stopDaemon(t *testing.T, pid int) {
	t.Helper()
	daemon, err := os.FindProcess(pid)
	require.NoError(t, err)
	require.NoError(t, daemon.Signal(unix.SIGSTOP))
	t.Cleanup(func() { _ = daemon.Kill() }) // it has exited, unless the test failed
	harness.AwaitStopped(t, pid)
}

func requireNoDaemon(d harness.Driver) {
	d.T.Helper()
	harness.Await(d.T, func() error {
		_, err := harness.Try(exec.Command("sh", "-c", `! pgrep -af "^[^ ]*/(rbd-fuse|glusterfs) .*$0"`, d.Root))
		return err
	})
}

func TestASecondNodeIsRefusedUntilATakeoverHasCutOffTheFirst(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	a := onNode(harness.NewNamedDriver(t, "fence", cephPool(t)), "node-a")
	b := onNode(harness.NewNamedDriver(t, "fence", cephPool(t)), "node-b")
	a.OK("provision", named("data", "size", "16Mi", "imageFeatures", "layering, exclusive-lock"))
	onA := a.Mount("m", named("data"))
	a.Write(onA, "synced on a")
	harness.Run(t, "sync", "--file-system", onA)

	for _, args := range [][]string{{"mount", b.Path("m"), named("data")}, {"attach", named("data"), "node-b"}, {"delete", named("data")}} {
		require.Regexp(t, "node node-a has .* takeover data`", b.Fails("InUse", args...))
	}
	b.RequireNoLeftovers()
	a.Fails("InUse", "takeover", "data", "-o", "json")

	// A falls silent for so long that Ceph forgets it.
	daemon := fuseDaemon(a, "rbd-fuse")
	status := "rbd status " + backends.Key("fence", "data")
	address := ceph.Admin(t, status+` | sed -n 's/.*watcher=\([^ ]*\).*/\1/p'`)
	stopDaemon(t, daemon)
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("test", ceph.Admin(t, status), "=", "Watchers: none"))
		return err
	})

	b.KillAt("blocklisted", "takeover", "data")
	require.Contains(t, ceph.Admin(t, "ceph osd blocklist ls"), address)
	b.Fails("InUse", "mount", b.Path("m"), named("data"))
	require.Contains(t, b.Text("takeover", "data"), "node-a is cut off")
	onB := b.Mount("m", named("data"))
	require.Equal(t, "synced on a", b.Read(onB))
	b.Write(onB, "written on b")

	// A returns. Its writes go nowhere, and it neither gets the volume nor frees B's hold.
	require.NoError(t, unix.Kill(daemon, unix.SIGCONT))
	require.Contains(t, a.Fails("InUse", "mount", a.Path("second"), named("data")), "node-b")
	harness.Run(t, "dd", "if=/dev/zero", "of="+onA+"/file", "bs=4k", "count=1", "conv=notrunc")
	a.Unmount(onA)
	requireNoDaemon(a)
	require.Contains(t, a.Fails("InUse", "mount", onA, named("data")), "node-b")

	b.Unmount(onB)
	require.Equal(t, "written on b", a.Read(a.Mount("m", named("data"))))
	a.Unmount(onA)
	require.Equal(t, "no node holds the volume\n", b.Text("takeover", "data"))
	a.OK("delete", named("data"))
	require.NotContains(t, ceph.Admin(t, "rados -p rbd ls"), backends.Key("fence", "data"))
}

func TestANodeThatRebootsGetsItsVolumeBack(t *testing.T) {
	t.Parallel()
	d := harness.NewNamedDriver(t, "reboot", cephPool(t))
	d.Seed()
	dir := d.Mount("m", named("data"))
	// What a reboot leaves is the pool's files, and the fence.
	require.NoError(t, unix.Unmount(dir, 0))
	harness.Run(t, "losetup", "--detach", sandbox.LoopDevices(d.Root)[0])
	require.NoError(t, unix.Kill(fuseDaemon(d, "rbd-fuse"), unix.SIGKILL))
	require.NoError(t, unix.Unmount(sandbox.Mounts(t, d.Root)[0], unix.MNT_DETACH))

	harness.NewNamedDriver(t, "reboot", cephPool(t)).Fails("InUse", "delete", named("data"))
	require.Equal(t, "precious", d.Read(d.Mount("m", named("data"))))
	d.Unmount(dir)
	requireNoDaemon(d)
}

func TestAnEphemeralVolumeEndsWithItsPodThoughItsClientDied(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	d := harness.NewNamedDriver(t, "crash", cephPool(t)+"inline: {}\n")
	dir := d.Mount("m", fromPod("shop", "scratch", "size", "16Mi", "ephemeral", "true", "kubernetes.io/pod.uid", "uid"))
	image := backends.Key("crash", "shop/scratch/uid")
	require.NoError(t, unix.Kill(fuseDaemon(d, "rbd-fuse"), unix.SIGKILL))
	require.Contains(t, ceph.Admin(t, "rbd status "+image), "watcher=")
	d.Unmount(dir)
	require.NotContains(t, ceph.Admin(t, "rados -p rbd ls"), image)
}

func TestARepeatedDetachRemovesWhatTheFirstLeft(t *testing.T) {
	t.Parallel()
	d := harness.NewNamedDriver(t, "redetach", cephPool(t))
	d.OK("provision", named("data", "size", "16Mi"))
	d.OK("attach", named("data"), "node")
	d.KillAt("state-removed", "detach", "data", "node")
	require.NotEmpty(t, sandbox.Leftovers(t, d.PoolPath()))
	d.OK("detach", "data", "node")
	d.RequireNoLeftovers()
}

// With the daemon stopped, any question that reached it would hang.
func TestAScanOfTheLoopDevicesDoesNotReachRBDFuse(t *testing.T) {
	t.Parallel()
	d := harness.NewNamedDriver(t, "scanned", cephPool(t))
	dir := d.Mount("m", named("data", "size", "16Mi"))
	d.Write(dir, "precious")
	harness.Run(t, "sync", "--file-system", dir)
	stopDaemon(t, fuseDaemon(d, "rbd-fuse"))
	time.Sleep(1100 * time.Millisecond) // by default the kernel keeps a FUSE file's attributes for a second
	require.NotEmpty(t, harness.Run(t, "timeout", "--signal=KILL", "60", "losetup", "--noheadings", "--output=BACK-INO", sandbox.LoopDevices(d.Root)[0]))
	d.Unmount(dir)
	requireNoDaemon(d)
}

func TestARepeatedGrowthReachesTheLoopDevice(t *testing.T) {
	t.Parallel()
	d := harness.NewNamedDriver(t, "regrow", cephPool(t))
	d.Seed("size", "16Mi")
	grow := []string{"expandfs", named("data"), "", "", "48Mi", "16Mi"}
	d.KillAt("image-extended", grow...)
	d.OK(grow...)
	dir := d.Mount("m", named("data"))
	harness.Run(t, "fallocate", "--length=20M", dir+"/big")
	require.Equal(t, "precious", d.Read(dir))
	d.Unmount(dir)
}

func TestAnExistingImageIsNeverFormattedOrDeleted(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	d := harness.NewNamedDriver(t, "borrow", cephPool(t))
	ceph.Admin(t, `mkdir old; printf old >old/file; mkfs.ext4 -q -d old old.img 16M; rbd import --no-progress old.img old; rbd create --size 16M blank`)
	options := func(image string, more ...string) string {
		return fromPod("shop", "static.pv", append(more, "existing", image)...)
	}
	require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), options("blank")), "never reformatted")
	require.Equal(t, "0", ceph.Admin(t, "rbd export --no-progress blank - | tr -d '\\0' | wc -c"))
	d.Fails("Conflict", "mount", d.Path("m"), options("old", "kubernetes.io/fsType", "xfs"))
	d.Fails("NotFound", "mount", d.Path("m"), options("absent"))
	d.Fails("Invalid", "mount", d.Path("m"), options("--version"))
	d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "inline", "existing", "old"))
	d.Fails("Denied", "delete", options("old"))

	first, second := d.Mount("1", options("old")), d.Mount("2", fromPod("bank", "another.pv", "existing", "old"))
	require.Equal(t, "old", d.Read(second))
	require.Len(t, sandbox.LoopDevices(d.Root), 1)
	require.Contains(t, harness.NewNamedDriver(t, "borrow", cephPool(t)).Fails("InUse", "mount", d.Path("3"), options("old")), "takeover existing:old")
	d.Unmount(first, second)
	d.OK("expandfs", options("old"), "", "", "64Mi", "16Mi")
	harness.Run(t, "fallocate", "--length=40M", d.Mount("1", options("old"))+"/big")
	d.Unmount(first)
	require.Empty(t, ceph.Admin(t, "rbd image-meta list old | grep stowage || true"))
	require.Empty(t, d.Volumes())
}

func TestACephKeyFromASecretGoesNowhere(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	d := harness.NewNamedDriver(t, "secret", ceph.Pool("mapper: fuse")+"inline: {}\n")
	for _, tool := range []string{"rbd", "rados", "rbd-fuse"} {
		d = d.WithTool(tool, `echo "$@" >>`+d.Path("argv")+`; /usr/bin/env >>`+d.Path("argv")+`; exec $REAL "$@"`)
	}
	options := func(key string) string {
		return fromPod("shop", "data", "size", "16Mi", "kubernetes.io/secret/key", encoded(key))
	}
	wrong, err := base64.StdEncoding.DecodeString(ceph.Key)
	require.NoError(t, err)
	wrong[20]++

	require.Contains(t, d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "data", "size", "16Mi")), "keyFile")
	for _, key := range []string{`a,b$c!d "e'f\g`, base64.StdEncoding.EncodeToString(wrong)} {
		requireNowhere(d, key, d.Fails("Denied", "mount", d.Path("m"), options(key)))
	}
	require.Contains(t, d.Fails("Invalid", "mount", d.Path("m"), fromPod("shop", "data", "kubernetes.io/secret/userKey", "eA==")), `no key "key"`)

	dir := d.Mount("m", options(ceph.Key+"\n"))
	require.Contains(t, harness.Run(t, "cat", d.Path("argv")), "lock get")
	requireNowhere(d, ceph.Key, harness.Run(t, "ps", "-eo", "args"))
	require.Equal(t, "600", harness.Run(t, "stat", "-c", "%a", keptSecrets(d, "shop/data")[0]))
	d.Unmount(dir) // with no secret, and yet it frees the volume
	require.Empty(t, keptSecrets(d, "shop/data"))
	harness.NewNamedDriver(t, "secret", cephPool(t)).Text("rm", "shop/data")
}

func TestCephStopsInMidOperation(t *testing.T) {
	ceph := servers.GetCeph(t)
	d := harness.NewNamedDriver(t, "outage", cephPool(t))
	d.Seed()
	dir := d.Mount("m", named("data"))

	// The OSD dies after the image is made, and before it is labelled.
	dies := d.WithTool("rbd", `$REAL "$@" || exit; case "$*" in *" create "*) kill -9 `+strconv.Itoa(ceph.OSD.Pid(t))+"; esac")
	impatient(dies).Fails("Unavailable", "provision", named("new", "size", "16Mi"))
	ceph.OSD.AwaitExit()
	ceph.Monitor.Signal(t, unix.SIGSTOP)
	for _, args := range [][]string{{"mount", d.Path("other"), named("absent")}, {"delete", named("absent")}} {
		impatient(d).Fails("Unavailable", args...)
	}
	ceph.Monitor.Kill(t)
	impatient(d).Fails("Unavailable", "provision", named("new", "size", "16Mi"))

	ceph.Monitor.Start(t)
	ceph.OSD.Start(t)
	ceph.Admin(t, "rbd ls")
	d.OK("provision", named("new", "size", "16Mi"))
	require.Equal(t, []string{"data", "new"}, d.Names())
	require.Len(t, strings.Fields(ceph.Admin(t, "rbd ls | grep "+backends.Key("outage", "new"))), 1)
	d.Write(dir, "precious")
	d.Unmount(dir)
	d.Text("gc")
	harness.NewNamedDriver(t, "outage", cephPool(t)).RequireSeed()
	requireNoDaemon(d)

	missing := harness.NewNamedDriver(t, "outage", ceph.Pool("pool: gone, keyFile: "+ceph.KeyFile))
	missing.Fails("Unavailable", "mount", missing.Path("m"), named("data"))
}

func TestDoctorFindsAWrongKeyADeadServerAndADeadClient(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	installed := func(d harness.Driver) harness.Driver {
		d = d.With("STOWAGE_PLUGIN_DIR=" + d.Path("plugins"))
		d.Text("install")
		return d
	}
	wrong := harness.NewNamedDriver(t, "doctor", ceph.Pool("mapper: fuse, keyFile: /etc/passwd"))
	silent := harness.NewNamedDriver(t, "doctor", "backend: rbd\ntimeout: 5s\nsettings: {mapper: fuse, monitors: ['"+harness.HostIP+":6790'], keyFile: "+ceph.KeyFile+"}")
	for _, d := range []harness.Driver{wrong, silent} {
		require.Equal(t, []string{"fault storage"}, installed(d).Doctor())
	}

	d := installed(glusterDriver(t, "doctor"))
	dir := d.Mount("m", named("data", "size", "16Mi"))
	require.Empty(t, d.Doctor())
	require.NoError(t, unix.Kill(fuseDaemon(d, "glusterfs"), unix.SIGKILL))
	require.Equal(t, []string{"fault mounts", "fault mounts"}, d.Doctor("--fix"), "the pod's, and the client's own")
	d.Unmount(dir)
	require.Empty(t, d.Doctor())
}

func TestAChainOfClonesStaysShortAndLeavesNothingInCeph(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	d := harness.NewNamedDriver(t, "clones", ceph.NewPool(t, "clones", "mapper: fuse"))
	d.Seed()
	dir := d.Mount("m", named("data"))
	d.Write(dir, "written, and not synced")
	for _, step := range []string{"frozen", "captured", "volume-drafted"} {
		d.KillAt(step, "provision", named("1", "fromVolume", "data"))
	}
	d.OK("provision", named("1", "fromVolume", "data"))
	d.Unmount(dir)

	// As if it were the twelfth of a chain.
	ceph.Admin(t, "rbd image-meta set clones/"+backends.Key("clones", "1")+" stowage.depth 12")
	d.OK("provision", named("2", "fromVolume", "1"))
	require.Contains(t, ceph.Admin(t, "rbd info clones/"+backends.Key("clones", "1")), "parent:")
	require.NotContains(t, ceph.Admin(t, "rbd info clones/"+backends.Key("clones", "2")), "parent:")
	require.Equal(t, "written, and not synced", d.Read(d.Mount("m", named("2"))))
	d.Unmount(dir)
	for _, name := range []string{"data", "1", "2"} {
		d.OK("delete", named(name))
	}
	require.Empty(t, ceph.Admin(t, "rbd ls clones; rbd trash ls --all clones; rados -p clones ls | grep -E 'stowage|rbd_(data|header|id)' || true"))
}
