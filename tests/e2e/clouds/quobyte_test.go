//go:build e2e

package clouds

import (
	"os"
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

// newQuobyte also returns a way to get a node with its client.
func newQuobyte(t *testing.T) (*clouds.Quobyte, func() harness.Driver) {
	t.Parallel()
	q := clouds.NewQuobyte(t)
	return q, func() harness.Driver { return harness.NewDriver(t, q.Pool).With("PATH=" + q.Path) }
}

func TestQuobyteConformance(t *testing.T) {
	q := clouds.NewQuobyte(t)
	t.Setenv("PATH", q.Path)
	backendtest.Run(t, backendtest.Subject{Pool: "name: test\n" + q.Pool, Size: 8 * backends.MiB})
}

func TestQuobyteIsSharedAndItsQuotaGrows(t *testing.T) {
	q, node := newQuobyte(t)
	a, b := node(), node()
	require.Equal(t, "many-nodes", a.OK("provision", named("data", "size", "4Mi")).Volume.Reach)
	here, there := a.Mount("m", named("data")), b.Mount("m", named("data"))
	a.Write(here, "precious")
	require.Equal(t, "precious", b.Read(there))
	big := make([]byte, 6*backends.MiB)
	require.ErrorIs(t, os.WriteFile(there+"/big", big, 0o600), unix.ENOSPC)

	q.Inspect(dataKey, func(v *clouds.QuobyteVolume) { v.Limits["FILE_COUNT"] = 1000 })
	a.OK("expandfs", named("data"), "", here, "8Mi", "4Mi")
	require.NoError(t, os.WriteFile(there+"/big", big, 0o600))
	var limits map[string]int64
	q.Inspect(dataKey, func(v *clouds.QuobyteVolume) { limits = v.Limits })
	require.Equal(t, map[string]int64{"LOGICAL_DISK_SPACE": 8 * backends.MiB, "FILE_COUNT": 1000}, limits, "an operator's limit stays")

	// One client serves a node's volumes, and pods can stop without the API.
	other := a.Mount("other", named("other", "size", "4Mi"))
	q.Inject(clouds.Faults{Down: true})
	a.Unmount(here)
	require.Contains(t, sandbox.Mounts(t, a.PoolPath()), a.PoolPath("clients", "all"))
	a.Unmount(other)
	require.Equal(t, "precious", b.Read(there))
	b.Unmount(there)
}

func TestQuobyteParameters(t *testing.T) {
	q, node := newQuobyte(t)
	d := node()
	d.OK("provision", named("plain", "size", "1Mi"))
	d.OK("provision", named("data", "size", "1Mi", "user", "app", "group", "staff", "quobytetenant", "shop", "quobyteConfig", "SSD", "createQuota", "true"))
	for name, want := range map[string][]string{"plain": {"root", "root", "DEFAULT", "BASE"}, "data": {"app", "staff", "shop", "SSD"}} {
		var got []string
		q.Inspect(backends.Key(d.Pool, name), func(v *clouds.QuobyteVolume) { got = []string{v.User, v.Group, v.Tenant, v.Configuration} })
		require.Equal(t, want, got)
	}
	d.Seed() // with no word of its tenant
	for key, remedy := range map[string]string{
		"quobyteTenant": "does not know the tenant", "registry": "pool.yaml", "quobyteAPIServer": "apiServer", "adminSecretName": "passwordFile", "createQuota": "true",
	} {
		require.Contains(t, d.Fails("Invalid", "provision", named("other", "size", "1Mi", key, "false")), remedy)
	}
	require.Zero(t, q.Disks("other-"))
}

func TestQuobyteRegistries(t *testing.T) {
	q, _ := newQuobyte(t)
	with := func(registry string) harness.Driver {
		return harness.NewDriver(t, "backend: quobyte\nsettings: {registry: "+registry+"}").With("PATH=" + q.Path)
	}
	with(`["one:7861", "192.0.2.1:7861", "[2001:db8::1]:7861"]`).OK("init")
	for _, registry := range []string{`[]`, `one`, `"one:0"`, `"one:7861/volume"`, `"-o:1"`, `":7861"`, `["one:7861", "two"]`} {
		require.Contains(t, with(registry).Fails("Invalid", "init"), "registry")
	}
	d := with(`"unknown:7861"`)
	require.Contains(t, d.Fails("Unavailable", "mount", d.Path("m"), fromPod("shop", "static.pv", "existing", "old")), "unknown:7861")
}

func TestQuobyteExistingVolumeNeedsNoAPI(t *testing.T) {
	q, _ := newQuobyte(t)
	require.NoError(t, os.WriteFile(q.AddVolume("old", "shop", "app#staff@old")+"/file", []byte("old"), 0o644))
	pool, _, _ := strings.Cut(q.Pool, ", apiServer")
	d := harness.NewDriver(t, pool+"}").With("PATH=" + q.Path)
	existing := func(name string) string { return fromPod("shop", "static.pv", "existing", name) }
	require.Equal(t, "old", d.Read(d.Mount("m", existing("app#staff@old"))))
	d.Fails("NotFound", "mount", d.Path("n"), existing("absent"))
	d.Fails("Invalid", "mount", d.Path("n"), existing("../.."))
	d.Fails("Denied", "delete", existing("app#staff@old"))
	require.Contains(t, d.Fails("Invalid", "provision", named("data", "size", "1Mi")), "apiServer")
	d.Unmount(d.Path("m"))
}

func TestQuobyteAppliesFSGroupOnlyToItsOwnVolumes(t *testing.T) {
	q, node := newQuobyte(t)
	d := node()
	capabilities := d.OK("init").Capabilities
	require.False(t, capabilities["fsGroup"] || capabilities["selinuxRelabel"])
	q.AddVolume("old", "shop", "old")
	d.OK("provision", named("data.pv", "size", "1Mi", "mode", "0700"))
	const fsGroup = "kubernetes.io/mounterArgs.FsGroup"
	ours := d.Mount("ours", fromPod("shop", "data.pv", fsGroup, "3000"))
	old := d.Mount("old", fromPod("shop", "old.pv", fsGroup, "3000", "existing", "old"))
	require.Equal(t, "3000 2770\n0 755", harness.Run(t, "stat", "-c", "%g %a", ours, old))
	d.Unmount(ours, old)
}

func TestQuobyteFaults(t *testing.T) {
	q, node := newQuobyte(t)
	s, d := site{t, q.Cloud}, node()
	wrongCredentials(s)
	outage(s)
	createsOnce(s, clouds.Faults{LoseCreateReply: true})

	q.Inject(clouds.Faults{FailLate: true})
	d.Fails("Unavailable", "provision", named("data", "size", "1Mi"))
	require.Zero(t, q.Disks("data-"), "a volume that gets no quota is removed")

	d.KillAt("volume-drafted", "provision", named("data", "size", "64Mi"))
	d.Fails("NotFound", "mount", d.Path("m"), named("data"))
	provisionAtOnce(s)
	require.Equal(t, 64*backends.MiB, d.Describe("data").Size)
}

func TestQuobyteNamesakes(t *testing.T) {
	q, node := newQuobyte(t)
	d := node()
	provisionAtOnce(site{t, q.Cloud})
	d.Seed()
	q.AddVolume(dataKey, "shop")
	d.RequireSeed()
	d.OK("delete", named("data"))
	d.Fails("Conflict", "delete", named("data"))
	d.Fails("Conflict", "provision", named("data", "size", "1Mi"))
	require.Equal(t, 1, q.Disks("data-"), "the other tenant's is left alone")
}
