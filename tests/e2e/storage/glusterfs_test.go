//go:build e2e

package storage

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

func glusterDriver(t *testing.T, pool string) harness.Driver {
	return harness.NewNamedDriver(t, pool, servers.GetGluster(t).Pool("volume: gv0"))
}

func TestEachVolumeGetsItsOwnGroup(t *testing.T) {
	t.Parallel()
	a, b := glusterDriver(t, "gids"), glusterDriver(t, "gids")
	provision := func(name string) []string {
		return []string{"provision", named(name, "size", "8Mi", "gidMin", "5000", "gidMax", "5002", "mode", "2770")}
	}
	gid := func(name string) string {
		return a.OK(provision(name)...).Volume.Annotations["pv.beta.kubernetes.io/gid"]
	}
	a.KillAt("gid-taken", provision("killed")...)
	require.Contains(t, b.Text("gc"), "killed-")
	a.Text("gc")

	other := make(chan map[string]int)
	go func() { other <- b.AtOnce(provision("x"), provision("y"), provision("z")) }()
	require.Equal(t, map[string]int{"": 3}, a.AtOnce(provision("z"), provision("y"), provision("x")))
	require.Equal(t, map[string]int{"": 3}, <-other)
	require.ElementsMatch(t, []string{"5000", "5001", "5002"}, []string{gid("x"), gid("y"), gid("z")})
	require.Contains(t, a.Fails("NoSpace", provision("fourth")...), "gidMax")

	freed := gid("y")
	b.OK("delete", named("y"))
	require.Equal(t, freed, gid("fourth"))
	dir := a.Mount("m", named("fourth"))
	require.Equal(t, "2770 "+freed, harness.Run(t, "stat", "-c", "%a %g", dir))
	a.Unmount(dir)
	a.Fails("Invalid", "provision", named("w", "size", "8Mi", "gidMin", "9", "gidMax", "8"))
}

func TestFSGroupChangesOnlyTheTopOfAWritableVolumeOfOurs(t *testing.T) {
	t.Parallel()
	d := glusterDriver(t, "fsgroup")
	capabilities := d.OK("init").Capabilities
	require.False(t, capabilities["fsGroup"] || capabilities["selinuxRelabel"])
	const fsGroup = "kubernetes.io/mounterArgs.FsGroup"
	d.OK("provision", named("data.pv", "size", "8Mi", "mode", "1700", "gidMin", "5000"))
	plain := d.Mount("plain", fromPod("shop", "data.pv"))
	harness.Run(t, "sh", "-ec", `cd "$0"; mkdir -m 700 private; install -m 600 /dev/null private/key`, plain)
	after := func(options ...string) string {
		d.Unmount(d.Mount("m", fromPod("shop", "data.pv", options...)))
		return harness.Run(t, "sh", "-ec", `cd "$0"; stat -c '%g %a' . private private/key`, plain)
	}
	const below = "\n0 700\n0 600"
	require.Equal(t, "5000 1700"+below, after(fsGroup, "3000", "kubernetes.io/readwrite", "ro"))
	require.Equal(t, "5000 1700"+below, after(fsGroup, "3000", "readOnly", "true"))
	require.Equal(t, "5000 1700"+below, after(fsGroup, "3000", "existing", "gv0/fsgroup/volumes/"+backends.Key(d.Pool, "data.pv")+"/data"))
	require.Equal(t, "3000 3770"+below, after(fsGroup, "3000"))
	require.Equal(t, "3000 3770"+below, after())
	require.Equal(t, "0 3770"+below, after(fsGroup, "0"))
	for _, bad := range []string{"-1", "staff", "4294967296"} {
		require.Contains(t, d.Fails("Invalid", "mount", d.Path("m"), fromPod("shop", "data.pv", fsGroup, bad)), "FsGroup")
	}
	d.Unmount(plain)
}

func TestWhereQuotasAreOffProvisionSaysSo(t *testing.T) {
	t.Parallel()
	gluster := servers.GetGluster(t)
	gluster.Create(t, "plain")
	d := harness.NewNamedDriver(t, "plain", gluster.Pool("volume: plain"))
	require.Contains(t, d.Fails("Unavailable", "provision", named("data", "size", "8Mi")), "gluster volume quota plain enable")
	require.Empty(t, harness.Run(t, "find", gluster.Brick("plain")+"/plain", "-mindepth", "2"), "no directory, and no group")

	// Nothing listens at the first server.
	lax := harness.NewNamedDriver(t, "plain", "backend: glusterfs\nsettings: {volume: plain, quota: off, servers: ['::1', "+harness.HostIP+"]}")
	lax.Seed()
	lax.RequireSeed()
	require.False(t, lax.OK("init").Capabilities["supportsMetrics"])
}

func TestAnExistingGlusterVolumeOrDirectory(t *testing.T) {
	t.Parallel()
	gluster := servers.GetGluster(t)
	gluster.Create(t, "old")
	d := harness.NewNamedDriver(t, "borrow", gluster.Pool(""))
	existing := func(name string) string { return fromPod("shop", "static.pv", "existing", name) }
	whole := d.Mount("whole", existing("old"))
	harness.Run(t, "sh", "-ec", `cd "$0"; mkdir part; printf old >part/file; ln -s /etc link`, whole)
	part := d.Mount("part", existing("old/part"))
	require.Equal(t, "old", d.Read(part))
	d.Unmount(whole, part)

	d.Fails("NotFound", "mount", d.Path("m"), existing("old/absent"))
	d.Fails("Unavailable", "mount", d.Path("m"), existing("absent"))
	for _, name := range []string{"old/link", "old/../..", "--help"} {
		d.Fails("Invalid", "mount", d.Path("m"), existing(name))
	}
	d.Fails("Denied", "delete", existing("old/part"))
	require.Contains(t, d.Fails("Invalid", "provision", named("data", "size", "8Mi")), "no setting volume")
	requireNoDaemon(d)
}

func TestOneClientServesANodeAndSurvivesItsKubeletsCgroup(t *testing.T) {
	t.Parallel()
	hierarchies, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	require.NoError(t, err)
	for tool, d := range map[string]harness.Driver{"glusterfs": glusterDriver(t, "cgroup"), "rbd-fuse": harness.NewNamedDriver(t, "cgroup", cephPool(t))} {
		var members []string
		for _, h := range hierarchies {
			if cgroup := filepath.Join(h.Mountpoint, "kubelet-"+tool); !strings.Contains(h.VFSOptions, "cpuset") && os.Mkdir(cgroup, 0o755) == nil {
				members = append(members, filepath.Join(cgroup, "cgroup.procs"))
			}
		}
		require.NotEmpty(t, members)
		join := "for f in " + strings.Join(members, " ") + "; do echo $$ >$f; done; "
		kubelet := exec.Command("sh", "-ec", join+"echo joined; exec sleep 600")
		joined, err := kubelet.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, kubelet.Start())
		_, err = joined.Read(make([]byte, 8))
		require.NoError(t, err)

		called := d.Under("/bin/sh", "-ec", join+`exec "$@"`, "sh")
		dirs := []string{called.Mount("a", named("a", "size", "16Mi"))}
		if tool == "glusterfs" {
			dirs = append(dirs, called.Mount("b", named("b", "size", "16Mi")))
		}
		daemon := fuseDaemon(d, tool) // which finds exactly one
		require.NotContains(t, harness.Run(t, "ls", "-l", fmt.Sprint("/proc/", daemon, "/fd")), "/records/", "it inherits no lock")

		for pid := range strings.FieldsSeq(harness.Run(t, append([]string{"cat"}, members...)...)) {
			number, _ := strconv.Atoi(pid)
			_ = unix.Kill(number, unix.SIGKILL) // each hierarchy lists it again
		}
		require.Error(t, kubelet.Wait())
		for _, dir := range dirs {
			d.Write(dir, "after the restart")
			harness.Run(t, "sync", dir+"/file")
		}
		d.Unmount(dirs...)
		requireNoDaemon(d)
	}
}

func TestUnmountSucceedsThoughTheFUSEDaemonIsDeadOrStopped(t *testing.T) {
	t.Parallel()
	d := glusterDriver(t, "fuse")
	d.Seed()
	for _, signal := range []unix.Signal{unix.SIGKILL, unix.SIGSTOP} {
		first, second := d.Mount("1", named("data")), d.Mount("2", named("data"))
		daemon := fuseDaemon(d, "glusterfs")
		require.NoError(t, unix.Kill(daemon, signal))
		d.Unmount(first)
		if signal == unix.SIGKILL {
			require.Equal(t, "precious", d.Read(d.Mount("1", named("data"))), "a new pod gets a new client")
			d.Unmount(first)
		}
		d.Unmount(second)
		d.RequireNoLeftovers()
		_ = unix.Kill(daemon, unix.SIGCONT) // it then finds its mount gone
		requireNoDaemon(d)
	}

	d = harness.NewNamedDriver(t, "fuse", cephPool(t))
	d.Seed()
	for _, signal := range []unix.Signal{unix.SIGKILL, unix.SIGSTOP} {
		dir := d.Mount("m", named("data"))
		require.NoError(t, os.WriteFile(dir+"/unsynced", []byte("kept"), 0o600))
		if daemon := fuseDaemon(d, "rbd-fuse"); signal == unix.SIGSTOP {
			stopDaemon(t, daemon)
		} else {
			require.NoError(t, unix.Kill(daemon, signal))
		}
		d.Unmount(dir)
		d.RequireNoLeftovers()
		requireNoDaemon(d)
	}
	dir := d.Mount("m", named("data"))
	require.Equal(t, "precious kept", d.Read(dir)+" "+harness.Run(t, "cat", dir+"/unsynced"), "a daemon that was only stopped loses nothing")
	d.Unmount(dir)
}

func TestGlusterStopsInMidOperation(t *testing.T) {
	gluster := servers.GetGluster(t)
	d, other := glusterDriver(t, "outage"), glusterDriver(t, "outage")
	d.Seed()
	dir := d.Mount("m", named("data"))

	// The server dies with a volume half made.
	half := other.WithFault("stop:gid-taken").Command("provision", named("new", "size", "8Mi"))
	var reply strings.Builder
	half.Stdout = &reply
	require.NoError(t, half.Start())
	harness.AwaitStopped(t, half.Process.Pid)
	gluster.Kill(t)
	require.NoError(t, half.Process.Signal(unix.SIGCONT))
	require.Error(t, half.Wait())
	require.Contains(t, reply.String(), `"Unavailable"`)
	for _, driver := range []harness.Driver{d, other} {
		impatient(driver).Fails("Unavailable", "mount", driver.Path("2"), named("absent"))
		impatient(driver).Fails("Unavailable", "delete", named("absent"))
	}

	gluster.Start(t)
	gluster.Signal(t, "STOP")
	impatient(other).Fails("Unavailable", "mount", other.Path("2"), named("data"))
	gluster.Signal(t, "CONT")

	harness.Await(t, func() error { _, err := os.ReadFile(dir + "/file"); return err })
	require.Equal(t, "precious", d.Read(dir))
	other.OK("provision", named("new", "size", "8Mi"))
	require.Equal(t, []string{"data", "new"}, other.Names())
	require.Equal(t, "2000\n2001", harness.Run(t, "ls", gluster.Brick("gv0")+"/outage/gids"))
	d.Unmount(dir)
	require.Empty(t, sandbox.Mounts(t, other.Dir))
	requireNoDaemon(d)
	requireNoDaemon(other)
}
