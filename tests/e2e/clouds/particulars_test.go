//go:build e2e

package clouds

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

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

func TestTheFinderPicksTheRightOneOfSeveralRealDisks(t *testing.T) {
	t.Parallel()
	d := harness.NewDriver(t, "")
	// The subsystem makes the kernel give each namespace a second, hidden, device.
	flags := []string{"-device", "virtio-scsi-pci", "-device", "nvme-subsys,id=subsystem", "-device", "nvme,serial=controller,subsys=subsystem"}
	for n, device := range []string{
		"scsi-hd,scsi-id=0,lun=0,serial=first,wwn=0x6000c29000000001", "scsi-hd,scsi-id=0,lun=1,serial=second,wwn=0x6000c29000000002",
		"nvme-ns,nsid=2,eui64=2", "nvme-ns,nsid=3,eui64=3",
	} {
		file := d.WriteFile(fmt.Sprint(n), fmt.Sprint("disk", n))
		require.NoError(t, os.Truncate(file, 4<<20))
		flags = append(flags, "-drive", fmt.Sprintf("file=%s,format=raw,if=none,id=d%d", file, n), "-device", fmt.Sprintf("%s,drive=d%d", device, n))
	}
	guest.Run(t, "finder.test -test.v -test.run RealDisks | tee /dev/console | grep -e '--- PASS: TestRealDisks'", []string{"virtio_scsi", "sd_mod", "nvme"}, flags...)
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
	require.Regexp(t, `(?s)/roomyheap @.*/vim25/types @`, trace)
	require.NotContains(t, trace, "\ngc 1 @")
}
