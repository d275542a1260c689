//go:build e2e

package clouds

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/clouds"
	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
)

func topology(d harness.Driver, name string, more ...string) string {
	d.T.Helper()
	var reply struct {
		Volume struct{ Topology map[string]string }
	}
	require.NoError(d.T, json.Unmarshal([]byte(d.OK("provision", named(name, append(more, "size", "1G")...)).Output), &reply))
	return reply.Volume.Topology["topology.kubernetes.io/region"] + " " + reply.Volume.Topology["topology.kubernetes.io/zone"]
}

const selected = "kubernetes.io/claim.zone"

func TestZonesInGCE(t *testing.T) {
	t.Parallel()
	d := site{t, clouds.NewGCE(t, clouds.NewMachines(t, map[string]string{"a": "a", "b": "b", "c": "c"}))}.on("control", "")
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

func TestZonesAndParametersInAzure(t *testing.T) {
	t.Parallel()
	d := site{t, clouds.NewAzure(t, clouds.NewMachines(t, map[string]string{"a": "1"}))}.on("control", "")
	require.Equal(t, "westeurope westeurope-2", topology(d, "zonal", "skuName", "premium_lrs", selected, "westeurope-2"))
	require.Equal(t, "westeurope ", topology(d, "redundant", "skuName", "Premium_ZRS", selected, "westeurope-2"))
	require.Equal(t, "westeurope ", topology(d, "no-zone", "location", "WestEurope", selected, "0"))
	require.Contains(t, d.Fails("Invalid", "provision", named("old", "size", "1G", "storageAccount", "mine")), "unmanaged")
}

func TestADiskOnAnotherDatastoreIsFoundByItsNameAlone(t *testing.T) {
	t.Parallel()
	s := site{t, clouds.NewVSphere(t, clouds.NewMachines(t, map[string]string{"node1": "1"}))}
	s.on("control", "").OK("provision", named("data", "size", "16Mi", "datastore", "LocalDS_1", "diskformat", "eagerZeroedThick"))
	require.Contains(t, s.on("node1", "").Fails("Invalid", "provision", named("other", "size", "16Mi", "datastore", "absent")), "absent")
	s.on("node1", "").Seed()
	s.on("node1", "").RequireSeed()
}

// A LUN says nothing of which disk is there, so the filesystem must.
func TestAnotherVolumesDeviceAtTheSameLUNIsNotUsed(t *testing.T) {
	t.Parallel()
	s := site{t, clouds.NewAzure(t, clouds.NewMachines(t, map[string]string{"node1": "1"}))}
	d := s.on("node1", "")
	var links []string
	for _, name := range []string{"a", "b"} {
		d.Unmount(d.Mount("m", named(name, "size", "1Gi")))
	}
	for _, name := range []string{"a", "b"} {
		links = append(links, filepath.Join(s.Sysfs("node1"), "class/block", filepath.Base(d.OK("attach", named(name), "node1").Device), "device"))
	}
	harness.Run(t, "sh", "-ec", `mv "$0" "$0.old"; mv "$1" "$0"; mv "$0.old" "$1"`, links[0], links[1])
	require.Contains(t, d.Fails("Conflict", "mount", d.Path("m"), named("a")), "holds the filesystem")
	for _, name := range []string{"a", "b"} {
		d.OK("detach", name, "node1")
	}
}

func TestTheFinderPicksTheRightOneOfTwoRealSCSIDisks(t *testing.T) {
	t.Parallel()
	d := harness.NewDriver(t, "")
	flags := []string{"-device", "virtio-scsi-pci"}
	for n, disk := range []string{"serial=first,wwn=0x6000c29000000001", "serial=second,wwn=0x6000c29000000002"} {
		file := d.WriteFile(fmt.Sprint(n), fmt.Sprint("disk", n))
		require.NoError(t, os.Truncate(file, 4<<20))
		flags = append(flags, "-drive", fmt.Sprintf("file=%s,format=raw,if=none,id=d%d", file, n), "-device", fmt.Sprintf("scsi-hd,drive=d%[1]d,scsi-id=0,lun=%[1]d,%[2]s", n, disk))
	}
	guest.Run(t, "finder.test -test.v -test.run RealDisks | grep -e '--- PASS: TestRealDisks'", []string{"virtio_scsi", "sd_mod"}, flags...)
}

func TestTheFullBuildIsSmallAndTheLiteOneHasNoCloud(t *testing.T) {
	t.Parallel()
	info, err := os.Stat(harness.Program("stowage"))
	require.NoError(t, err)
	require.Less(t, info.Size(), int64(40e6))
	for backend, settings := range map[string]string{
		"gcepd": "project: p", "quobyte": "registry: ['r:1']", "photon": "endpoint: e, project: p", "flocker": "endpoint: e",
	} {
		d := harness.NewDriver(t, "backend: "+backend+"\nsettings: {"+settings+"}")
		d.OK("init") // which also shows that nothing else is printed
		d.Argv = []string{harness.Program("stowage-lite")}
		require.Contains(t, d.Fails("Invalid", "init"), "lite")
	}
}

func TestTheFullBuildStartsWithoutAGarbageCollection(t *testing.T) {
	t.Parallel()
	trace := harness.NewDriver(t, "").With("GODEBUG=inittrace=1,gctrace=1").Text("--version")
	require.Regexp(t, `(?s)/roomyheap @.*/vim25/types @.*/openstorage/api @`, trace)
	require.NotContains(t, trace, "\ngc 1 @")
}
