//go:build e2e

package clouds

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vmware/govmomi/simulator"

	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
)

func startVSphere(t testing.TB, m *clouds.Machines) *clouds.Cloud {
	return clouds.NewVSphere(t, m).Cloud
}

func newVSphere(t *testing.T) (site, *clouds.VSphere) {
	t.Parallel()
	v := clouds.NewVSphere(t, clouds.NewMachines(t, map[string]string{"node1": "1", "node2": "1"}))
	return site{t, v.Cloud}, v
}

// locationOf is the file that earlier releases did not write.
func locationOf(d harness.Driver, name string) string {
	return "[LocalDS_0] stowage/local/" + d.Describe(name).Key + ".location"
}

// oldDisk makes a disk as the in-tree plugin left it, with a file that says "old".
func oldDisk(d harness.Driver, v *clouds.VSphere, path string) {
	harness.Run(d.T, "mkfs.ext4", "-q", "-d", filepath.Dir(d.WriteFile("content/file", "old")), v.AddDiskAt(path))
}

// A simulated task is usually over before the driver asks about it, and a real one is not.
// The delay holds for every simulator in this process, so this test runs alone.
func TestVSphereCallsWaitForSlowTasksAtOnce(t *testing.T) {
	d := site{t, startVSphere(t, clouds.NewMachines(t, map[string]string{"node1": "1"}))}.on("node1", "attach: node")
	simulator.TaskDelay.Delay = 100 // milliseconds
	t.Cleanup(func() { simulator.TaskDelay.Delay = 0 })
	var provisions [][]string
	for _, name := range []string{"a", "b", "c"} {
		provisions = append(provisions, []string{"provision", named(name, "size", "16Mi")})
	}
	require.Equal(t, map[string]int{"": 3}, d.AtOnce(provisions...))
}

func TestVSphereFollowsADiskThroughStorageVMotion(t *testing.T) {
	s, v := newVSphere(t)
	a, b := s.on("node1", "attach: node"), s.on("node2", "attach: node")
	dir := a.Mount("m", named("data", "size", "16Mi"))
	a.Write(dir, "precious")
	undo := v.CloneDisks("node1", "node2")
	v.StorageVMotion("node1", "LocalDS_1")
	require.Contains(t, b.Fails("InUse", "delete", named("data")), "node1")
	undo()
	v.StorageVMotion("node1", "LocalDS_0")
	a.Unmount(dir)
	require.Zero(t, s.Plugged())

	require.EqualValues(t, 16<<20, b.Volumes()[0].Size)
	b.RequireSeed()
	b.OK("delete", named("data"))
	require.Empty(t, v.Paths())
}

func TestVSphereFollowsAnExistingDisk(t *testing.T) {
	s, v := newVSphere(t)
	d, control := s.on("node2", "attach: node"), s.on("control", "")
	oldDisk(d, v, "[LocalDS_0] kubevols/a.vmdk")
	options := fromPod("shop", "static.pv", "existing", "[LocalDS_0] kubevols/a.vmdk")
	control.OK("attach", options, "node1")
	v.StorageVMotion("node1", "LocalDS_1")
	control.OK("detach", "static.pv", "node1")
	require.Zero(t, s.Plugged())
	require.Equal(t, "old", d.Read(d.Mount("m", options)))
	d.Unmount(d.Path("m"))
}

func TestVSphereDetachesAMovedDiskOnlyOnceItsPlaceIsRecorded(t *testing.T) {
	s, v := newVSphere(t)
	d, control := s.on("node1", ""), s.on("control", "")
	d.Seed()
	v.RefuseUploads.Store(true)
	d.RequireSeed()
	v.RefuseUploads.Store(false)

	control.OK("attach", named("data"), "node1")
	v.StorageVMotion("node1", "LocalDS_1")
	v.RefuseUploads.Store(true)
	require.Contains(t, control.Fails("Unavailable", "detach", "data", "node1"), "stays attached")
	v.RefuseUploads.Store(false)
	control.OK("detach", "data", "node1")
	d.RequireSeed()
}

// Storage vMotion gives a name such as node1_1.vmdk to one disk after another.
func TestVSphereLeavesAnotherDiskAtAMovedOnesPath(t *testing.T) {
	s, v := newVSphere(t)
	const moved = "[LocalDS_1] node1/node1_1.vmdk"
	control := s.on("control", "")
	control.OK("provision", named("data", "size", "16Mi"))
	control.OK("attach", named("data"), "node1")
	v.StorageVMotion("node1", "LocalDS_1")
	control.OK("detach", "data", "node1")
	v.RemoveDisk(moved)
	v.AddDiskAt(moved)
	control.OK("delete", named("data"))
	require.Equal(t, []string{moved}, v.Paths())
}

func TestVSphereDoesNotChooseBetweenTwoDisksWithOneUUID(t *testing.T) {
	s, v := newVSphere(t)
	control := s.on("control", "")
	control.OK("provision", named("data", "size", "16Mi"))
	home := v.Paths()[0]
	control.OK("attach", named("data"), "node1")
	v.StorageVMotion("node1", "LocalDS_1")
	v.AddDiskAt(home) // as a move that has not removed its source
	require.Contains(t, control.Fails("Unavailable", "attach", named("data"), "node2"), "node1_1.vmdk")
	v.RemoveDisk(home)
	control.OK("detach", "data", "node1")
	require.Zero(t, s.Plugged())
}

func TestVSphereWithDisksThatAnEarlierReleaseAttached(t *testing.T) {
	s, v := newVSphere(t)
	d, control := s.on("node1", ""), s.on("control", "")
	d.Seed()
	home, location := v.Paths()[0], locationOf(control, "data")
	control.OK("attach", named("data"), "node1")
	v.RemoveFile(location)

	undo := v.MakeInaccessible("node1")
	require.Contains(t, control.Fails("Unavailable", "detach", "data", "node1"), "inaccessible")
	undo()

	// Nothing says where it went, so the message must say what to do.
	v.StorageVMotion("node1", "LocalDS_1")
	require.Contains(t, control.Fails("Unavailable", "detach", "data", "node1"), "Storage vMotion")
	v.MoveBack("node1", home)

	// Any call that sees it attached is enough.
	require.True(t, *control.OK("isattached", named("data"), "node1").Attached)
	v.StorageVMotion("node1", "LocalDS_1")
	control.OK("detach", "data", "node1")
	d.RequireSeed()
	require.Zero(t, s.Plugged())
}

func TestVSphereKnowsAPathAsAMachineReportsIt(t *testing.T) {
	for name, paths := range map[string][2]string{
		"vSAN":              {"[LocalDS_2] kubevols/a.vmdk", "[LocalDS_2] kubevols/a.vmdk"},
		"datastore cluster": {"[LocalDS_1] kubevols/a.vmdk", "[Pod/LocalDS_1] kubevols/a.vmdk"},
	} {
		t.Run(name, func(t *testing.T) {
			s, v := newVSphere(t)
			d, control := s.on("node1", ""), s.on("control", "")
			oldDisk(d, v, paths[0])
			options := fromPod("shop", "static.pv", "existing", paths[1])
			control.OK("attach", options, "node1")
			require.Contains(t, control.Fails("InUse", "attach", options, "node2"), "node1")
			require.Equal(t, "old", d.Read(d.Mount("m", options)))
			d.Unmount(d.Path("m"))
			control.OK("detach", "static.pv", "node1")
			require.Zero(t, s.Plugged())
		})
	}
}

// It is found by its name alone, though it is not on the default datastore.
func TestVSphereMakesAVolumeOnVSAN(t *testing.T) {
	s, v := newVSphere(t)
	s.on("control", "").OK("provision", named("data", "size", "16Mi", "datastore", "LocalDS_2"))
	require.NotContains(t, v.Paths()[0], "stowage/")
	s.on("node1", "").Seed()
	s.on("node2", "").RequireSeed()
	s.on("control", "").OK("delete", named("data"))
	require.Empty(t, v.Paths())
}

func TestVSphereDoesNotTakeAnInaccessibleMachinesDiskForFree(t *testing.T) {
	s, v := newVSphere(t)
	control := s.on("control", "")
	control.OK("provision", named("data", "size", "16Mi"))
	control.OK("attach", named("data"), "node1")
	undo := v.MakeInaccessible("node1")
	for _, args := range [][]string{{"detach", "data", "node1"}, {"attach", named("data"), "node2"}, {"delete", named("data")}} {
		require.Regexp(t, "node1.*inaccessible", control.Fails("Unavailable", args...))
	}
	undo()
	control.OK("detach", "data", "node1")

	// A disk that has left it is not held up.
	v.MakeInaccessible("node1")
	require.Contains(t, control.Fails("Unavailable", "attach", named("data"), "node1"), "inaccessible")
	s.on("node2", "").Seed()
}

func TestVSphereListsMachinesAgainWhileOneIsBeingDeleted(t *testing.T) {
	s, v := newVSphere(t)
	d := s.on("node1", "")
	d.OK("provision", named("data", "size", "16Mi"))
	v.FailListings(3)
	d.Seed()
	require.Zero(t, v.FailListings(0))
}

// The parameters are those of CreateVolume in Kubernetes' pkg/volume/vsphere_volume.
func TestVSphereTakesTheInTreePluginsClasses(t *testing.T) {
	s, v := newVSphere(t)
	is := func(datastore, format, fsType string) func(harness.Volume) {
		return func(made harness.Volume) {
			require.Equal(t, map[string]string{"[" + datastore + "] stowage/local/" + made.Key + ".vmdk": format}, v.Formats())
			require.Equal(t, fsType, made.FSType)
		}
	}
	classes := []harness.Class{
		{Parameters: harness.Options{"diskformat": "thin"}, Check: is("LocalDS_0", "thin", "ext4")},
		{Parameters: harness.Options{"diskformat": "zeroedthick", "datastore": "LocalDS_1", "fstype": "xfs"}, Check: is("LocalDS_1", "preallocated", "xfs")},
		{Parameters: harness.Options{"diskformat": "eagerZeroedThick", "datastore": "Pod/LocalDS_1"}, Check: is("LocalDS_1", "eagerZeroedThick", "ext4")},
		{Parameters: harness.Options{"datastore": "absent"}, Refusal: "absent"},
		{Parameters: harness.Options{"fstype": "ext3"}, Refusal: "use ext4 or xfs"},
	}
	policy := strings.Fields("storagePolicyName hostFailuresToTolerate forceProvisioning cacheReservation diskStripes objectSpaceReservation iopsLimit")
	for _, name := range policy {
		classes = append(classes, harness.Class{Parameters: harness.Options{name: "1"}, Refusal: "set datastore to one whose default policy"})
	}
	s.on("control", "").RequireClasses("1Gi", append(policy, "diskformat", "datastore", "fstype"), classes...)
}
