//go:build e2e

// Package clouds tests the backends that talk to a service over HTTPS, against what stands in for each.
package clouds

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

var (
	named   = harness.Named
	fromPod = harness.FromPod

	services = map[string]func(testing.TB, *clouds.Machines) *clouds.Cloud{
		"cinder": startOpenStack, "vsphere": startVSphere,
		"gcepd":     func(t testing.TB, m *clouds.Machines) *clouds.Cloud { return clouds.NewGCE(t, m).Cloud },
		"azuredisk": func(t testing.TB, m *clouds.Machines) *clouds.Cloud { return clouds.NewAzure(t, m).Cloud },
		"photon":    func(t testing.TB, m *clouds.Machines) *clouds.Cloud { return clouds.NewPhoton(t, m).Cloud },
	}
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "e2e-programs"), Cgroups: true})
}

// site is one cloud, with three machines in one zone.
type site struct {
	*testing.T
	*clouds.Cloud
}

// on returns the driver on a machine. "control" is none of the cloud's. Each has a state of its own.
func (s site) on(machine, more string) harness.Driver {
	d := harness.NewDriver(s.T, s.Pool+more).With("STOWAGE_SYSFS=" + s.Sysfs(machine))
	return d.Under("/usr/bin/unshare", "--uts", "/bin/sh", "-c", `/bin/hostname "$0" && exec "$@"`, machine+".example.com")
}

// siteCase must leave its cloud with no disk attached, and no volume.
type siteCase struct {
	name string
	run  func(site)
}

func TestEachCloud(t *testing.T) {
	// The conformance suite runs in this process, which is "node1" of one cloud after another.
	require.NoError(t, unix.Sethostname([]byte("node1")))
	sites := map[string]*clouds.Cloud{}
	for name, start := range services {
		sites[name] = start(t, clouds.NewMachines(t, map[string]string{"node1": "1", "node2": "1", "doomed": "1"}))
		t.Run(name+"/conformance", func(t *testing.T) {
			t.Setenv("STOWAGE_SYSFS", sites[name].Sysfs("node1"))
			backendtest.Run(t, backendtest.Subject{Pool: "name: test\n" + sites[name].Pool, Size: map[bool]int64{true: 16 * backends.MiB, false: backends.GiB}[name == "vsphere"]})
		})
	}
	for name, cloud := range sites {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if name == "cinder" {
				cinderCases(t)
			}
			for _, c := range append(surprises(cloud), []siteCase{
				{"mount attaches, and the data follows to another node", nodeMode},
				{"a controller with no state attaches and detaches", controllerMode},
				{"an existing disk", existingDisk},
				{"disks attached at once do not collide", attachAtOnce},
				{"an operation fails late", lateFailures},
				{"throttling, a lost reply and expired tokens", roughService},
				{"a service that is down or hangs is not an empty one", func(s site) { outage(s, []string{"detach", "absent", "node1"}) }},
				{"wrong credentials", wrongCredentials},
				{"a machine that no longer exists", machineGone},
			}...) {
				t.Run(c.name, func(t *testing.T) {
					cloud.Inject(clouds.Faults{})
					c.run(site{t, cloud})
					require.Zero(t, cloud.Plugged())
				})
			}
		})
	}
}

func nodeMode(s site) {
	a, b := s.on("node1", "attach: node"), s.on("node2", "attach: node")
	require.False(s, a.OK("init").Capabilities["attach"])
	dir := a.Mount("m", named("data", "size", "1Gi", "fsType", "xfs"))
	a.Write(dir, "precious")
	require.Contains(s, b.Fails("InUse", "mount", b.Path("m"), named("data")), "node1")
	b.Fails("InUse", "delete", named("data"))
	if grow := []string{"expandfs", named("data"), "", dir, "2Gi", "1Gi"}; s.Immutable {
		require.Contains(s, a.Fails("Invalid", grow...), "cannot grow")
	} else {
		a.OK(grow...)
		harness.Run(s, "fallocate", "--length=1500M", dir+"/big")
	}
	a.Unmount(dir)

	b.KillAt("attached", "mount", b.Path("m"), named("data"))
	b.Text("gc")
	require.Zero(s, s.Plugged())

	// As an attachment that finishes after its call has given up.
	s.on("control", "").OK("attach", named("data"), "node2")
	b.RequireSeed()
	require.Zero(s, s.Plugged())
	b.OK("attach", named("data"), "node2")
	b.RequireSeed()
	require.Equal(s, 1, s.Plugged(), "the node's own attach stays until detach")
	b.OK("detach", "data", "node2")
	b.OK("delete", named("data"))
}

func controllerMode(s site) {
	control := func() harness.Driver { return s.on("control", "") }
	require.True(s, control().OK("init").Capabilities["attach"])
	control().OK("provision", named("pv.data", "size", "1Gi"))
	for _, node := range []string{"node1", "node2"} {
		d, options := s.on(node, ""), fromPod("shop", "pv.data")
		d.Fails("NotFound", "waitforattach", "", options)
		control().OK("attach", options, node+".example.com")
		require.True(s, *control().OK("isattached", options, node+".example.com").Attached)
		require.Contains(s, control().Fails("InUse", "attach", options, "doomed"), node)
		control().OK("detach", "pv.data", "doomed")

		device := d.OK("waitforattach", "/dev/vdb", options).Device
		d.OK("mountdevice", d.Path("global"), "/dev/null", options)
		require.Equal(s, device, harness.Run(s, "findmnt", "-no", "SOURCE", d.Path("global")))
		dir := d.Mount("m", options)
		d.Write(dir, d.Read(dir)+node)
		require.Equal(s, map[string]string{"node1": "node1", "node2": "node1node2"}[node], d.Read(dir))
		d.Unmount(dir)
		d.OK("unmountdevice", d.Path("global"))
		require.Equal(s, 1, s.Plugged(), "it stays until detach")
		control().OK("detach", "pv.data", node+".example.com")
	}
	control().OK("delete", named("pv.data"))
}

func existingDisk(s site) {
	existing, file := s.AddDisk("old")
	options := fromPod("shop", "static.pv", "existing", existing)
	d := s.on("node1", "")
	require.Contains(s, d.Fails("Conflict", "mount", d.Path("m"), options), "never reformatted")
	harness.Run(s, "mkfs.ext4", "-q", "-d", filepath.Dir(d.WriteFile("content/file", "old")), file)

	if s.Immutable {
		require.Contains(s, s.on("control", "").Fails("Invalid", "attach", options, "node1"), "attach: node")
		d = s.on("node1", "attach: node")
	} else {
		s.on("control", "").OK("attach", options, "node1")
	}
	require.Equal(s, "old", d.Read(d.Mount("m", options)))
	d.Unmount(d.Path("m"))
	require.Equal(s, !s.Immutable, s.Plugged() == 1, "what a controller has attached stays")
	s.on("control", "").OK("detach", "static.pv", "node1")
	d.Fails("Denied", "delete", options)
	d.Fails("Invalid", "mount", d.Path("m"), fromPod("shop", "static.pv", "existing", "../*"))
	require.Empty(s, d.Volumes())
}

func attachAtOnce(s site) {
	d := s.on("node1", "attach: node")
	var provisions, mounts, unmounts, deletes [][]string
	for n := range 5 {
		name := fmt.Sprint("v", n)
		provisions, deletes = append(provisions, []string{"provision", named(name, "size", "1Gi")}), append(deletes, []string{"delete", named(name)})
		mounts, unmounts = append(mounts, []string{"mount", d.Path(name), named(name)}), append(unmounts, []string{"unmount", d.Path(name)})
	}
	all := map[string]int{"": 5}
	require.Equal(s, all, d.AtOnce(provisions...))
	require.Equal(s, []string{"v0", "v1", "v2", "v3", "v4"}, d.Names(), "on three pages")
	if s.Paged {
		brokenPage(s)
	}
	require.Equal(s, all, d.AtOnce(mounts...))
	for _, name := range d.Names() {
		require.Empty(s, d.Read(d.Path(name)), "each has a device of its own")
		d.Write(d.Path(name), name)
	}
	require.Equal(s, all, d.AtOnce(unmounts...))
	require.Equal(s, all, d.AtOnce(deletes...))
}

func lateFailures(s site) {
	d := s.on("node1", "attach: node")
	s.Inject(clouds.Faults{FailLate: true})
	d.Fails("Unavailable", "provision", named("data", "size", "1Gi"))
	require.Zero(s, s.Disks("data-"))
	require.Empty(s, d.Volumes())
	d.OK("provision", named("data", "size", "1Gi"))

	s.Inject(clouds.Faults{FailLate: true})
	d.Fails("Unavailable", "mount", d.Path("m"), named("data"))
	s.RequireStruck(s)
	d.RequireNoLeftovers()
	d.Seed()
	d.OK("delete", named("data"))
}

func roughService(s site) {
	createsOnce(s, clouds.Faults{Throttle: 2}, clouds.Faults{ExpireTokens: true}, clouds.Faults{LoseCreateReply: true})
}

func createsOnce(s site, each ...clouds.Faults) {
	d := harness.NewDriver(s.T, s.Pool)
	for _, faults := range each {
		s.Inject(faults)
		if reply := d.Call("provision", named("data", "size", "1Gi")); reply.Status != "Success" {
			require.True(s, faults.LoseCreateReply && reply.Code == "Unavailable", "%+v: %s", faults, reply.Output)
			d.OK("provision", named("data", "size", "1Gi"))
		}
		s.RequireStruck(s)
		require.Equal(s, 1, s.Disks("data-"))
		d.OK("delete", named("data"))
		require.Zero(s, s.Disks("data-"))
	}
}

// outage tries delete, and any more calls that would succeed for a volume that is missing.
func outage(s site, more ...[]string) {
	d := harness.NewDriver(s.T, s.Pool+"timeout: 1s")
	defer s.Inject(clouds.Faults{})
	s.Inject(clouds.Faults{Down: true})
	for _, args := range append(more, []string{"delete", named("absent")}) {
		d.Fails("Unavailable", args...)
	}
	s.Inject(clouds.Faults{Hang: true})
	d.OK("init")
	d.Fails("Unavailable", "delete", named("absent"))
}

func wrongCredentials(s site) {
	d := harness.NewDriver(s.T, "")
	// The pool's last setting is its credentials.
	file := strings.TrimRight(s.Pool[strings.LastIndex(s.Pool, " ")+1:], "}\n")
	text, err := os.ReadFile(file)
	require.NoError(s, err)
	const wrong = "WRONG-s3cret"
	forged := strings.ReplaceAll(string(text), s.Secret, wrong)
	denied := harness.NewDriver(s.T, strings.Replace(s.Pool, file, d.WriteFile("forged", forged), 1))
	message := denied.Fails("Denied", "delete", named("absent"))
	require.NotContains(s, message+harness.Run(s, "cat", denied.PoolPath("stowage.log")), wrong)
}

func machineGone(s site) {
	control := s.on("control", "")
	control.OK("provision", named("data", "size", "1Gi"))
	control.OK("attach", named("data"), "doomed")
	s.DestroyMachine("doomed")
	control.OK("detach", "data", "doomed")
	require.False(s, *control.OK("isattached", named("data"), "doomed").Attached)
	control.Fails("Invalid", "attach", named("data"), "doomed")
	s.on("node2", "").Seed()
	control.OK("delete", named("data"))
}
