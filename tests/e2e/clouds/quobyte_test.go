//go:build e2e

package clouds

import (
	"fmt"
	"os"
	"regexp"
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

func TestQuobyteInTreeClasses(t *testing.T) {
	q, node := newQuobyte(t)
	d := node()
	gives := func(want string, parameters harness.Options) harness.Class {
		return harness.Class{Parameters: parameters, Check: func(made harness.Volume) {
			var got string
			q.Inspect(made.Key, func(v *clouds.QuobyteVolume) {
				got = fmt.Sprintln(v.User, v.Group, v.Tenant, v.Configuration, v.Limits["LOGICAL_DISK_SPACE"])
			})
			require.Equal(t, want+"\n", got)
			require.Equal(t, backends.MiB, made.Size)
			d.Unmount(d.Mount("m", named(made.Name))) // with no word of its tenant
		}}
	}
	apiServer := regexp.MustCompile(`apiServer: '(.*?)'`).FindStringSubmatch(q.Pool)[1]
	// Those of Provision in Kubernetes' pkg/volume/quobyte/quobyte.go.
	documented := []string{"quobyteAPIServer", "registry", "adminSecretName", "adminSecretNamespace", "user", "group", "quobyteConfig", "quobyteTenant", "createQuota"}
	d.RequireClasses("1Mi", documented,
		gives("root root DEFAULT BASE 1048576", nil),
		gives("app staff shop SSD 1048576", harness.Options{
			"quobyteAPIServer": apiServer + "/", "registry": "two.example.com:7861", "adminSecretName": "admin", "adminSecretNamespace": "kube-system",
			"user": "app", "group": "staff", "quobytetenant": "shop", "quobyteConfig": "SSD", "createQuota": "true",
		}),
		gives("root root DEFAULT BASE 0", harness.Options{"createQuota": "False"}),
		harness.Class{Parameters: harness.Options{"quobyteTenant": "bank"}, Refusal: "does not know the tenant"},
		harness.Class{Parameters: harness.Options{"registry": "other:7861"}, Refusal: "the setting registry"},
		harness.Class{Parameters: harness.Options{"quobyteAPIServer": "http://other:7860"}, Refusal: "the setting apiServer"},
	)
}

func TestAQuobyteVolumeWithNoQuotaKeepsItsSizeAndHasNoLimit(t *testing.T) {
	q, node := newQuobyte(t)
	d := node()
	options := named("data", "size", "1Mi", "createQuota", "false")
	d.OK("provision", options)
	d.OK("provision", options)
	dir := d.Mount("m", named("data"))
	d.OK("expandfs", named("data"), "", dir, "2Mi", "1Mi")
	require.NoError(t, os.WriteFile(dir+"/big", make([]byte, 3*backends.MiB), 0o600))
	require.Equal(t, 2*backends.MiB, d.Describe("data").Size)
	require.Regexp(t, `"sizeEnforced": ?false`, d.Text("describe", "-o", "json", "data"))
	q.Inspect(dataKey, func(v *clouds.QuobyteVolume) { require.Empty(t, v.Limits) })
	d.Unmount(dir)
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
	recursive := harness.NewDriver(t, strings.Replace(q.Pool, "settings: {", "settings: {recursiveFSGroup: true, ", 1))
	require.True(t, recursive.OK("init").Capabilities["fsGroup"])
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
