//go:build e2e

package clouds

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
)

type flockerSite struct {
	*testing.T
	*clouds.Flocker
}

func newFlocker(t *testing.T) flockerSite {
	return flockerSite{t, clouds.NewFlocker(t, clouds.NewMachines(t, map[string]string{"node1": "1", "node2": "1"}))}
}

// on returns the driver on a machine, which Flocker knows by its boot_id. Its other mounts are shared with the test.
func (s flockerSite) on(machine, more string) harness.Driver {
	d := harness.NewDriver(s.T, s.Pool+more)
	era := s.EraFile(machine)
	if machine == "control" {
		era = d.WriteFile("era", "00000000-0000-4000-8000-000000000000\n")
	}
	return d.Under("/usr/bin/unshare", "--mount", "--propagation", "unchanged", "/bin/sh", "-ec",
		`/bin/mount --make-private /proc; /bin/mount --bind "$0" /proc/sys/kernel/random/boot_id; exec "$@"`, era)
}

func TestFlockerConformance(t *testing.T) {
	t.Parallel()
	s := newFlocker(t)
	backendtest.Run(t, backendtest.Subject{Pool: "name: test\n" + s.Pool, Size: 64 * backends.MiB})
	require.Zero(t, s.Leases())
}

func TestFlockerMovesADatasetToTheNodeThatMountsIt(t *testing.T) {
	t.Parallel()
	s := newFlocker(t)
	control, a, b := s.on("control", ""), s.on("node1", ""), s.on("node2", "")
	require.Equal(t, 64*backends.MiB, control.OK("provision", named("data", "size", "1M")).Volume.Size)
	require.Contains(t, control.Fails("Unavailable", "mount", control.Path("m"), named("data")), "flocker-dataset-agent")

	dir := a.Mount("m", named("data"))
	a.Write(dir, "precious")
	require.Contains(t, b.Fails("InUse", "mount", b.Path("m"), named("data")), "node1")
	control.Fails("InUse", "delete", named("data"))
	require.Equal(t, "node1", s.Home(dataKey), "neither is left for the agents to do later")
	require.Equal(t, 1, s.Leases())
	require.Contains(t, a.Fails("Invalid", "expandfs", named("data"), "", dir, "1Gi", "64Mi"), "cannot grow")
	a.Unmount(dir)

	b.RequireSeed()
	require.Equal(t, "node2", s.Home(dataKey))
	a.KillAt("leased", "mount", a.Path("m"), named("data"))
	require.Equal(t, 1, s.Leases())
	a.Text("gc")
	require.Zero(t, s.Leases())
	a.RequireSeed()
}

// The in-tree plugin refused every parameter: see Provision in Kubernetes' pkg/volume/flocker/flocker_volume.go.
func TestFlockerInTreeClasses(t *testing.T) {
	t.Parallel()
	s := newFlocker(t)
	s.on("node1", "").RequireClasses("64Mi", nil,
		harness.Class{Check: func(v harness.Volume) { require.Equal(t, "node1", s.Home(v.Key)) }},
		harness.Class{Parameters: harness.Options{"fsType": "xfs"}, Refusal: "remove the option fsType"},
		harness.Class{Parameters: harness.Options{"endpoint": "elsewhere"}, Refusal: "pool.yaml"},
		harness.Class{Parameters: harness.Options{"mode": "0750"}, Refusal: `unknown key "mode"`},
	)
	require.Zero(t, s.Disks(""))
}

func TestFlockerCertificates(t *testing.T) {
	t.Parallel()
	s, foreign := newFlocker(t), newFlocker(t)
	for stem, message := range map[string]string{
		foreign.Issue("user-stowage"): "refuses us", s.Issue("node-1"): "refuses us", "/absent": "certFile",
	} {
		require.Contains(t, harness.NewDriver(t, s.PoolFor(stem)).Fails("Denied", "delete", named("absent")), message)
	}
	d := s.on("control", "")
	d.OK("delete", named("absent"))
	for _, stem := range []string{foreign.Issue("control-service"), s.Issue("node-1")} {
		s.Present(stem)
		require.Contains(t, d.Fails("Denied", "delete", named("absent")), "not trusted")
	}
	require.Contains(t, harness.NewDriver(t, "backend: flocker\nsettings: {endpoint: 'http://control'}").Fails("Invalid", "init"), "https")
}

func TestFlockerFaults(t *testing.T) {
	t.Parallel()
	s := newFlocker(t)
	outage(site{t, s.Cloud})
	createsOnce(site{t, s.Cloud}, clouds.Faults{LoseCreateReply: true})

	a, b := s.on("node1", ""), s.on("node2", "")
	hasty := func(machine string) harness.Driver { return s.on(machine, "timeout: 2s") }
	s.Inject(clouds.Faults{FailLate: true})
	require.Contains(t, hasty("node1").Fails("Unavailable", "provision", named("data", "size", "64Mi")), "flocker-dataset-agent")
	s.Inject(clouds.Faults{})
	a.Seed()
	require.Equal(t, 1, s.Disks("data-"))

	s.Inject(clouds.Faults{FailLate: true})
	d := hasty("node2")
	require.Contains(t, d.Fails("Unavailable", "mount", d.Path("m"), named("data")), "flocker-dataset-agent")
	d.Text("gc")
	require.Zero(t, s.Leases())
	s.Inject(clouds.Faults{})
	b.RequireSeed()
}

func TestFlockerNamesakesAndExistingDatasets(t *testing.T) {
	t.Parallel()
	s := newFlocker(t)
	d := s.on("node2", "")
	id, file := s.AddDisk("old")
	harness.Run(t, "mkfs.ext4", "-qF", "-d", filepath.Dir(d.WriteFile("content/file", "old")), file)
	existing := func(name string) string { return fromPod("shop", "static.pv", "existing", name) }
	for _, names := range [][2]string{{id, "old"}, {"old", id}} {
		require.Equal(t, "old", d.Read(d.Mount("m", existing(names[0]))))
		d.Fails("InUse", "mount", d.Path("n"), existing(names[1]))
		require.Equal(t, 1, s.Leases(), "its other name does not release it")
		d.Unmount(d.Path("m"))
	}
	s.AddDisk("old")
	require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), existing("old")), id)

	provisionAtOnce(site{t, s.Cloud})
	s.AddDisk(dataKey)
	d.Fails("Conflict", "delete", named("data"))
	require.Equal(t, 2, s.Disks("data-"))
}
