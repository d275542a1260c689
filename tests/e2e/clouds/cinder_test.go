//go:build e2e

package clouds

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
)

// openStack is a site with the controls of that cloud.
type openStack struct {
	site
	os *clouds.OpenStack
}

// theOpenStack is TestEachCloud's, since a sandbox has room for one Cinder.
var theOpenStack *clouds.OpenStack

func startOpenStack(t testing.TB, m *clouds.Machines) *clouds.Cloud {
	theOpenStack = clouds.NewOpenStack(t, m)
	return theOpenStack.Cloud
}

func cinderCases(t *testing.T) {
	o := theOpenStack
	for _, c := range []struct {
		name string
		run  func(openStack)
	}{
		{"an encrypted volume", encryptedVolume},
		{"an encrypted volume that holds data is not formatted", encryptedVolumeWithData},
		{"a failed extension", failedExtension},
		{"zones that are not Nova's", otherZones},
		{"statuses that last", lastingStatuses},
		{"a shelved server", shelvedServer},
		{"conflicts that last, and one that passes", novaConflicts},
		{"a multiattach volume", multiattachVolume},
		{"a server on ESXi", serverOnESXi},
		{"a server with too many disks", fullServer},
		{"the in-tree plugin's classes", cinderClasses},
	} {
		t.Run(c.name, func(t *testing.T) {
			o.Inject(clouds.Faults{})
			o.SetServer("node1", clouds.Server{})
			c.run(openStack{site{t, o.Cloud}, o})
			require.Zero(t, o.Plugged())
		})
	}
}

// provision makes the volume "data", and returns a controller.
func (s openStack) provision(more ...string) harness.Driver {
	control := s.on("control", "")
	control.OK("provision", named("data", append(more, "size", "1Gi")...))
	return control
}

func encryptedVolume(s openStack) {
	control, d := s.provision("type", "encrypted"), s.on("node1", "attach: node")
	require.True(s, s.os.Volume("data-").Encrypted)
	d.Seed()
	d.RequireSeed()
	control.OK("delete", named("data"))

	s.provision("type", "encrypted", "fsType", "xfs")
	dir := d.Mount("m", named("data"))
	d.OK("expandfs", named("data"), "", dir, "2Gi", "1Gi")
	harness.Run(s, "fallocate", "--length=1500M", dir+"/big")
	d.Unmount(dir)
	control.OK("delete", named("data"))
}

func encryptedVolumeWithData(s openStack) {
	control, d := s.provision("type", "encrypted"), s.on("node1", "")
	device, err := os.OpenFile(d.OK("attach", named("data"), "node1").Device, os.O_WRONLY|os.O_SYNC, 0)
	require.NoError(s, err)
	_, err = device.WriteAt([]byte(strings.Repeat("a row of a database with no filesystem\n", 30)), 64<<10)
	require.NoError(s, err)
	device.Close()
	require.Contains(s, d.Fails("Conflict", "mount", d.Path("m"), named("data")), "holds data")
	d.OK("detach", "data", "node1")
	control.OK("delete", named("data"))
}

func failedExtension(s openStack) {
	control, d := s.provision(), s.on("node1", "")
	control.OK("attach", named("data"), "node1")
	d.Seed()
	dir := d.Mount("m", named("data"))
	const advice = "error_extending.*administrator"
	require.Regexp(s, advice, d.Fails("Unavailable", "expandfs", named("data"), "", dir, fmt.Sprint(clouds.UnluckySize, "Gi"), "1Gi"))
	d.Unmount(dir)
	d.RequireSeed()
	require.Regexp(s, advice, control.Fails("Unavailable", "detach", "data", "node1"))
	s.SetStatus("data-", "")
	control.OK("detach", "data", "node1")
	control.OK("delete", named("data"))
}

func otherZones(s openStack) {
	d := s.on("control", "")
	require.Contains(s, d.Fails("Invalid", "provision", named("data", "size", "1Gi", selected, "rack-1")), "ignoreVolumeAZ")
	require.Equal(s, " nova", topology(d, "data", selected, "nova"))
	d.OK("delete", named("data"))

	d = harness.NewDriver(s.T, strings.Replace(s.Pool, "settings: {", "settings: {ignoreVolumeAZ: true, ", 1))
	for _, class := range [][]string{{}, {"availability", "nova"}} {
		require.Equal(s, " ", topology(d, "data", append(class, selected, "rack-1")...))
		d.OK("delete", named("data"))
	}
	require.Contains(s, d.Fails("Invalid", "provision", named("data", "size", "1Gi", "availability", "absent")), "absent")
}

func lastingStatuses(s openStack) {
	control, d := s.provision(), s.on("node1", "")
	for _, status := range []string{"maintenance", "awaiting-transfer", "backing-up"} {
		s.SetStatus("data-", status)
		require.Contains(s, control.Fails("Unavailable", "attach", named("data"), "node1"), status)
	}
	s.SetStatus("data-", "")
	control.OK("attach", named("data"), "node1")
	s.SetStatus("data-", "backing-up")
	d.Seed()
	s.SetStatus("data-", "")
	control.OK("detach", "data", "node1")
	control.OK("delete", named("data"))
}

func shelvedServer(s openStack) {
	control := s.provision()
	control.OK("attach", named("data"), "node1")
	s.os.Shelve("node1")
	v := s.os.Volume("data-")
	require.Equal(s, "reserved", v.Status)
	require.Empty(s, v.Attachments)
	require.Contains(s, control.Fails("InUse", "attach", named("data"), "node2"), "node1")
	control.OK("detach", "data", "node1")
	require.Equal(s, "available", s.os.Volume("data-").Status)
	require.Contains(s, control.Fails("Unavailable", "attach", named("data"), "node1"), "shelved")
	control.OK("delete", named("data"))
}

func novaConflicts(s openStack) {
	control := s.provision()
	control.OK("attach", named("data"), "node1")
	for remedy, condition := range map[string]clouds.Server{"evacuate": {HostDown: true}, "unlock": {Locked: true}, "reboot": {VMState: "error"}} {
		s.os.SetServer("node1", condition)
		require.Regexp(s, "node1.*"+remedy, control.Fails("Unavailable", "detach", "data", "node1"))
	}
	s.os.SetServer("node1", clouds.Server{Rebooting: 2})
	control.OK("detach", "data", "node1")
	require.Zero(s, s.os.SetServer("node1", clouds.Server{}))
	control.OK("delete", named("data"))
}

func multiattachVolume(s openStack) {
	control, d := s.provision("type", "multiattach"), s.on("node1", "")
	control.OK("attach", named("data"), "node1")
	d.Seed()
	control.Fails("InUse", "attach", named("data"), "node2")

	// Cinder no longer keeps a second server out, so the driver must.
	s.os.AttachToNamesake("data-")
	require.Contains(s, d.Fails("InUse", "mount", d.Path("m"), named("data")), clouds.Namesake)
	control.OK("detach", "data", clouds.Namesake)
	d.RequireSeed()
	control.OK("detach", "data", "node1")
	control.OK("delete", named("data"))
}

func serverOnESXi(s openStack) {
	control := s.provision()
	s.os.SetServer("node1", clouds.Server{OnESXi: true})
	s.on("node1", "").Seed()
	control.OK("delete", named("data"))
}

func fullServer(s openStack) {
	control := s.provision()
	s.os.SetServer("node1", clouds.Server{Full: true})
	require.Contains(s, control.Fails("NoSpace", "attach", named("data"), "node1"), "node1")
	control.OK("delete", named("data"))
}

// The parameters are those of CreateVolume in Kubernetes' pkg/volume/cinder.
func cinderClasses(s openStack) {
	s.on("control", "").RequireClasses("1Gi", []string{"type", "availability", "fstype"},
		harness.Class{Parameters: harness.Options{"type": "fast", "availability": "nova", "fstype": "xfs"}, Check: func(made harness.Volume) {
			v := s.os.Volume(made.Key)
			require.Equal(s, []string{"fast", "nova", "xfs"}, []string{v.Type, v.Zone, made.FSType})
		}},
		harness.Class{Parameters: harness.Options{"type": "absent"}, Refusal: "openstack volume type list"},
		harness.Class{Parameters: harness.Options{"fstype": "ext3"}, Refusal: "use ext4 or xfs"},
	)
}
