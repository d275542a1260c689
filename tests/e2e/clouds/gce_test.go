//go:build e2e

package clouds

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
)

// newGCE has one instance, node1, in the zone b.
func newGCE(t *testing.T) (*clouds.GCE, site) {
	t.Parallel()
	g := clouds.NewGCE(t, clouds.NewMachines(t, map[string]string{"node1": "b"}))
	return g, site{t, g.Cloud}
}

func TestZonesInGCE(t *testing.T) {
	t.Parallel()
	d := site{t, clouds.NewGCE(t, clouds.NewMachines(t, map[string]string{"a": "a", "b": "b", "c": "c"})).Cloud}.on("control", "")
	require.Equal(t, "europe-west1 europe-west1-b", topology(d, "given", "zone", "europe-west1-b", "type", "pd-ssd"))
	require.Equal(t, "europe-west1 europe-west1-c", topology(d, "selected", "zones", "europe-west1-b, europe-west1-c", selected, "europe-west1-c"))
	require.Equal(t, "europe-west1 europe-west1-c", topology(d, "selected", selected, "europe-west1-a"), "a repeat makes no second disk")
	d.Fails("Invalid", "provision", named("clash", "size", "1G", "zone", "europe-west1-b", selected, "europe-west1-c"))
	require.Contains(t, d.Fails("Invalid", "attach", named("given"), "a"), "zone europe-west1-b")

	zones := map[string]bool{}
	for n := range 3 {
		zone := topology(d, fmt.Sprint("data", n), "kubernetes.io/claim", fmt.Sprint("shop/data-db-", n))
		require.Equal(t, zone, topology(d, fmt.Sprint("log", n), "kubernetes.io/claim", fmt.Sprint("shop/log-db-", n)), "one pod's claims share a zone")
		zones[zone] = true
	}
	require.Len(t, zones, 3)
}

// The parameters are those of CreateVolume in pkg/volume/gcepd of Kubernetes 1.24.
func TestGCETakesAnInTreeClass(t *testing.T) {
	g, s := newGCE(t)
	is := func(zone, diskType, fsType string) func(harness.Volume) {
		return func(v harness.Volume) {
			require.Equal(t, clouds.GCEDisk{Zone: clouds.GCEZone + zone, Type: diskType, GiB: 1}, g.Inspect(v.Key))
			require.Equal(t, fsType, v.FSType)
		}
	}
	s.on("control", "").RequireClasses("1Gi", []string{"type", "zone", "zones", "replication-type", "fstype"},
		harness.Class{Parameters: harness.Options{}, Check: is("b", "pd-standard", "ext4")},
		harness.Class{Parameters: harness.Options{"type": "pd-ssd", "fstype": "xfs", "replication-type": "None", "zone": "europe-west1-c"}, Check: is("c", "pd-ssd", "xfs")},
		harness.Class{Parameters: harness.Options{"Zones": " europe-west1-d "}, Check: is("d", "pd-standard", "ext4")},
		harness.Class{Parameters: harness.Options{"zone": "europe-west1-c", "zones": "europe-west1-d"}, Refusal: "remove one"},
		harness.Class{Parameters: harness.Options{"replication-type": "regional-pd"}, Refusal: "pd.csi.storage.gke.io"},
	)
}

func TestGCEServesTheZonesThatItCanReach(t *testing.T) {
	g, s := newGCE(t)
	d := s.on("node1", "attach: node")
	d.Seed()
	d.OK("provision", named("far", "size", "1Gi", "zone", "europe-west1-c"))
	g.CutOff("europe-west1-c")
	d.RequireSeed()
	require.Contains(t, d.Fails("Unavailable", "delete", named("far")), "europe-west1-c")
	d.Fails("Unavailable", "provision", named("far", "size", "1Gi"))
	require.Equal(t, 1, s.Disks("far-"))
	listing, err := d.Command("ls").Output()
	require.Error(t, err)
	require.Contains(t, string(listing), "data")
}

func TestGCERepeatsAnOperationThatIsThrottledLate(t *testing.T) {
	g, s := newGCE(t)
	control := s.on("control", "")
	for _, args := range [][]string{{"provision", named("data", "size", "1Gi")}, {"attach", named("data"), "node1"}, {"detach", "data", "node1"}} {
		g.ThrottleLate()
		control.OK(args...)
	}
}

// The disk is still blank, so a creation that had failed would be removed and made again.
func TestGCEDoesNotTakeAnUnavailableDiskForAFailedOne(t *testing.T) {
	_, s := newGCE(t)
	control := s.on("control", "")
	control.OK("provision", named("data", "size", "1Gi"))
	s.SetStatus("data-", "UNAVAILABLE")
	require.Contains(t, control.Fails("Unavailable", "provision", named("data", "size", "1Gi")), "UNAVAILABLE")
}

func TestGCEMakesNoDiskThatItsNodeCannotTake(t *testing.T) {
	g, s := newGCE(t)
	control := s.on("control", "")
	claim := func(name, diskType string) string {
		return named(name, "size", "4Gi", "type", diskType, selected, "europe-west1-b", "kubernetes.io/claim.node", "node1.example.com")
	}
	for n, c := range []struct{ machine, refused, taken string }{
		{"n4-standard-4", "pd-standard", "hyperdisk-balanced"}, {"c4a-highcpu-8", "pd-ssd", "hyperdisk-balanced"}, {"c3-standard-4", "pd-standard", "pd-balanced"},
	} {
		name := fmt.Sprint("v", n)
		g.SetMachineType("node1", c.machine)
		require.Regexp(t, c.machine+".*"+c.taken, control.Fails("Invalid", "provision", claim(name, c.refused)))
		require.Zero(t, s.Disks(name))
		control.OK("provision", claim(name, c.taken))
		control.OK("attach", named(name), "node1")
		control.OK("detach", name, "node1")
	}
	g.SetMachineType("node1", "e2-medium")
	require.Contains(t, control.Fails("Invalid", "attach", named("v0"), "node1"), "run the pod on another kind of machine")
}

func TestAHyperdiskGetsThePerformanceThatItsNewSizeNeeds(t *testing.T) {
	g, s := newGCE(t)
	control := s.on("control", "")
	for diskType, c := range map[string]struct {
		from             string
		to               int64
		iops, throughput int64
	}{
		"hyperdisk-balanced": {"4Gi", 10, 3000, 0}, "hyperdisk-extreme": {"64Gi", 100, 200, 0},
		"hyperdisk-ml": {"100Gi", 200, 0, 24}, "hyperdisk-throughput": {"2Ti", 3072, 0, 30},
	} {
		control.OK("provision", named("data", "size", c.from, "type", diskType))
		control.OK("expandvolume", named("data"), "", fmt.Sprint(c.to, "Gi"), c.from)
		require.Equal(t, clouds.GCEDisk{Zone: "europe-west1-b", Type: diskType, GiB: c.to, IOPS: c.iops, Throughput: c.throughput}, g.Inspect("data-"))
		control.OK("delete", named("data"))
	}
}

func TestAHyperdiskThatIsTooSmallBlamesTheSize(t *testing.T) {
	_, s := newGCE(t)
	message := s.on("control", "").Fails("Invalid", "provision", named("data", "size", "1Gi", "type", "hyperdisk-balanced"))
	require.Regexp(t, "refuses the size 1Gi.*smaller than 4 GB", message)
}
