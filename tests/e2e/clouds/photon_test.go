//go:build e2e

package clouds

import (
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
)

// dataKey is what the storage calls the volume "data" of a harness.Driver.
var dataKey = backends.Key("local", "data")

func newPhoton(t *testing.T) (*clouds.Photon, site) {
	t.Parallel()
	p := clouds.NewPhoton(t, clouds.NewMachines(t, map[string]string{"node1": "1"}))
	return p, site{t, p.Cloud}
}

// provisionAtOnce makes the volume "data" from several machines, which share no lock.
func provisionAtOnce(s site) {
	var running sync.WaitGroup
	replies := make([]harness.Reply, 4)
	for i := range replies {
		d := harness.NewDriver(s.T, s.Pool)
		running.Go(func() { replies[i] = d.Call("provision", named("data", "size", "64Mi")) })
	}
	running.Wait()
	for _, reply := range replies {
		require.Equal(s, "Success", reply.Status, reply.Output)
	}
	require.Equal(s, 1, s.Disks("data-"))
}

func TestPhotonFlavors(t *testing.T) {
	p, s := newPhoton(t)
	d := s.on("control", "")
	require.Equal(t, backends.GiB, d.OK("provision", named("data", "size", "1M", "Flavor", "fast")).Volume.Size)
	d.OK("provision", named("plain", "size", "1Gi"))
	for name, want := range map[string]string{"data": "fast", "plain": "standard"} {
		flavor, _ := p.Inspect(backends.Key(d.Pool, name))
		require.Equal(t, want, flavor)
	}
	require.Contains(t, d.Fails("Invalid", "provision", named("other", "size", "1Gi", "flavor", "mint")), "flavor")
	d.Fails("NoSpace", "provision", named("other", "size", "1Ti"))
	noDefault := harness.NewDriver(t, strings.Replace(s.Pool, "defaultFlavor: standard, ", "", 1))
	require.Contains(t, noDefault.Fails("Invalid", "provision", named("other", "size", "1Gi")), "defaultFlavor")
	require.Zero(t, s.Disks("other-"))

	elsewhere := harness.NewDriver(t, strings.Replace(s.Pool, "project: ", "project: x", 1))
	require.Contains(t, elsewhere.Fails("Unavailable", "delete", named("data")), "ProjectNotFound", "its 404 is not the disk's")
}

func TestPhotonInTreeClasses(t *testing.T) {
	p, s := newPhoton(t)
	d := s.on("node1", "attach: node")
	// Those of CreateVolume in Kubernetes' pkg/volume/photon_pd/photon_util.go.
	d.RequireClasses("1Gi", []string{"flavor", "fstype"},
		harness.Class{Parameters: harness.Options{"flavor": "fast", "fstype": "xfs"}, Check: func(v harness.Volume) {
			d.Unmount(d.Mount("m", named(v.Name)))
			flavor, file := p.Inspect(v.Key)
			require.Equal(t, "fast xfs", flavor+" "+harness.Run(t, "blkid", "-p", "-o", "value", "-s", "TYPE", file))
		}},
		harness.Class{Parameters: harness.Options{"fstype": "ext3"}, Refusal: "use ext4 or xfs"},
	)
}

var photonEndpoint = regexp.MustCompile(`endpoint: '(.*?)'`)

func TestALaterPhotonHasAPrefix(t *testing.T) {
	t.Parallel()
	p := clouds.NewLaterPhoton(t, clouds.NewMachines(t, nil))
	require.Contains(t, harness.NewDriver(t, p.Pool).Fails("Unavailable", "delete", named("data")), "add /v1 to the pool's endpoint")

	d := harness.NewDriver(t, photonEndpoint.ReplaceAllString(p.Pool, "endpoint: '$1/v1'"))
	names := []string{"a", "b", "c"}
	for _, name := range names {
		d.OK("provision", named(name, "size", "1Gi"))
	}
	require.Equal(t, names, d.Names(), "on two pages")
}

func TestPhotonSignsIn(t *testing.T) {
	t.Parallel()
	for prefix, start := range map[string]func(testing.TB, *clouds.Machines) *clouds.Photon{"": clouds.NewPhoton, "/v1/": clouds.NewLaterPhoton} {
		p := start(t, clouds.NewMachines(t, nil))
		pool, _, _ := strings.Cut(photonEndpoint.ReplaceAllString(p.Pool, "authority: '$1', endpoint: '${1}"+prefix+"'"), "tokenFile")
		d := harness.NewDriver(t, pool+"user: "+clouds.PhotonUser+", passwordFile: password}")
		d.WriteFile("root/local/credentials/password", clouds.PhotonPassword+"\n")
		d.OK("provision", named("data", "size", "1Gi"))

		d.WriteFile("root/local/credentials/password", "WRONG-s3cret")
		message := d.Fails("Denied", "delete", named("data"))
		require.Contains(t, message, "passwordFile")
		require.NotContains(t, message+harness.Run(t, "cat", d.PoolPath("stowage.log")), "s3cret")
		require.Contains(t, harness.NewDriver(t, pool+"user: somebody}").Fails("Invalid", "delete", named("data")), "passwordFile")
		require.Equal(t, 1, p.Disks("data-"))
	}
}

func TestPhotonNamesakes(t *testing.T) {
	_, s := newPhoton(t)
	provisionAtOnce(s)
	d := s.on("node1", "attach: node")
	d.Seed()

	// One that is older, as its task has expired, and is not ours.
	s.AddDisk(dataKey)
	d.Fails("Conflict", "mount", d.Path("m"), named("data"))
	d.Fails("Conflict", "delete", named("data"))
	require.Equal(t, 2, s.Disks("data-"))
}

func TestPhotonReplacesOnlyADiskThatWasNeverMade(t *testing.T) {
	p, s := newPhoton(t)
	d := s.on("node1", "attach: node")
	p.SilenceHost()
	d.Fails("Unavailable", "provision", named("data", "size", "1Gi"))
	require.Zero(t, s.Disks("data-"))

	d.Seed()
	p.Break(dataKey)
	require.Contains(t, d.Fails("Unavailable", "provision", named("data", "size", "1Gi")), "untouched")
	_, file := p.Inspect(dataKey)
	require.Equal(t, "precious", harness.Run(t, "debugfs", "-R", "cat file", file))
}

func TestPhotonTakesADiskFromTheKernelAsItDetaches(t *testing.T) {
	_, s := newPhoton(t)
	s.on("node1", "attach: node").Seed()
	require.Equal(t, "1", harness.Run(t, "sh", "-c", `cat "$0"/devices/*/delete`, s.Sysfs("node1")))
}

// Its tags cannot say that a disk has been formatted.
func TestPhotonNeverFormatsADamagedFilesystem(t *testing.T) {
	p, s := newPhoton(t)
	d := s.on("node1", "attach: node")
	for _, fsType := range []string{"ext4", "xfs"} {
		d.Seed("fsType", fsType)
		_, path := p.Inspect(dataKey)
		file, err := os.OpenFile(path, os.O_WRONLY, 0)
		require.NoError(t, err)
		for _, offset := range []int64{0, backends.GiB - 4*backends.MiB} {
			_, err = file.WriteAt(make([]byte, 4*backends.MiB), offset)
			require.NoError(t, err)
		}
		require.NoError(t, file.Close())
		require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), named("data")), "never reformatted")
		d.OK("delete", named("data"))
	}
}

// Its tags cannot say which namespace came first.
func TestPhotonKeepsAPlainNameToTheNamespaceThatItWasMadeFor(t *testing.T) {
	_, s := newPhoton(t)
	d := s.on("node1", "attach: node")
	d.OK("provision", named("nobodys", "size", "1Gi"))
	d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "nobodys"))
	_, err := harness.Try(d.Command("grant", "nobodys", "shop"))
	require.ErrorContains(t, err, "give provision the option namespace")

	d.OK("provision", named("data", "size", "1Gi", "namespace", "shop"))
	d.Fails("Denied", "mount", d.Path("m"), fromPod("bank", "data"))
	d.Unmount(d.Mount("m", fromPod("shop", "data")))
}
