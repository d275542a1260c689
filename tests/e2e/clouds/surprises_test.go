//go:build e2e

package clouds

import (
	"path/filepath"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
)

// surprises returns the cases in which the service, or somebody else who uses it, does what the driver did not ask for.
func surprises(c *clouds.Cloud) (cases []siteCase) {
	add := func(applies bool, name string, run func(site)) {
		if applies {
			cases = append(cases, siteCase{name, run})
		}
	}
	add(true, "a read is throttled", throttledRead)
	add(true, "a mounted disk is moved to another machine", movedDisk)
	add(c.SetStatus != nil, "an unknown state is neither absent nor free", unknownState)
	add(c.BlockedStatus != "", "a lasting state is named", lastingState)
	add(c.BeginDetach != nil, "a disk on its way out is attached afresh", detachingDisk)
	add(c.Share != nil, "a disk has a second holder", secondHolder)
	add(c.FailsChanges, "a detach, a growth or a deletion fails late", lateChanges)
	return cases
}

// attached returns the driver of a controller, which has made the volume "data" and attached it to node1.
func (s site) attached() harness.Driver {
	control := s.on("control", "")
	control.OK("provision", named("data", "size", "1Gi"))
	control.OK("attach", named("data"), "node1")
	return control
}

// existingWithFile adds a disk as somebody else would, and returns the options of a PV for it. Its file says "old".
func (s site) existingWithFile(d harness.Driver, name string) (options string) {
	existing, file := s.AddDisk(name)
	harness.Run(s, "mkfs.ext4", "-q", "-d", filepath.Dir(d.WriteFile("content/file", "old")), file)
	return fromPod("shop", name+".pv", "existing", existing)
}

func throttledRead(s site) {
	s.Inject(clouds.Faults{ThrottleAny: 1})
	s.on("control", "").OK("detach", "absent", "node1")
	s.RequireStruck(s)
}

// brokenPage needs the volumes v0 to v4. A list that is cut short must not pass for the whole.
func brokenPage(s site) {
	d := s.on("control", "timeout: 2s")
	s.Inject(clouds.Faults{BreakPage: true})
	defer s.Inject(clouds.Faults{})
	require.Error(s, d.Command("ls").Run())
	if !s.Immutable {
		d.Fails("Unavailable", "detach", "static.pv", "node1") // its disk could be on a later page
	}
}

func movedDisk(s site) {
	d, control := s.on("node1", "attach: node"), s.on("control", "")
	dir := d.Mount("m", named("data", "size", "1Gi"))
	control.OK("detach", "data", "node1")
	control.OK("attach", named("data"), "node2")
	d.Unmount(dir)
	require.True(s, *control.OK("isattached", named("data"), "node2").Attached, "the first node must not take it from the second")
	control.OK("detach", "data", "node2")
	control.OK("delete", named("data"))
}

func unknownState(s site) {
	control, d := s.attached(), s.on("node1", "")
	s.SetStatus("data-", "hibernating")
	for _, args := range [][]string{
		{"mount", d.Path("m"), named("data")}, {"provision", named("data", "size", "1Gi")}, {"delete", named("data")},
		{"isattached", named("data"), "node2"}, {"detach", "data", "node1"},
	} {
		require.Contains(s, d.Fails("Unavailable", args...), "hibernating")
	}
	listing, _ := d.Command("ls").Output() // it also fails, since it cannot say who has the disk
	require.Contains(s, string(listing), "data")
	s.SetStatus("data-", "")
	control.OK("detach", "data", "node1")
	control.OK("delete", named("data"))
}

func lastingState(s site) {
	control, d := s.attached(), s.on("node1", "")
	refused := func(args ...string) { require.Contains(s, control.Fails("Unavailable", args...), s.BlockedStatus) }
	d.Seed()
	s.SetStatus("data-", s.BlockedStatus)
	d.RequireSeed()
	control.OK("detach", "data", "node2")
	refused("detach", "data", "node1")
	s.SetStatus("data-", "")
	control.OK("detach", "data", "node1")

	s.SetStatus("data-", s.BlockedStatus)
	refused("attach", named("data"), "node1")
	refused("expandvolume", named("data"), "", "2Gi", "1Gi")
	refused("delete", named("data"))
	s.SetStatus("data-", "")
	control.OK("delete", named("data"))
}

func detachingDisk(s site) {
	control, d := s.attached(), s.on("node1", "")
	before := s.Attachments()
	s.BeginDetach("data-")
	require.NotEqual(s, "Success", d.Call("waitforattach", "", named("data")).Status)
	control.OK("attach", named("data"), "node1")
	require.Equal(s, before+1, s.Attachments())

	s.BeginDetach("data-")
	d.Seed()
	require.Equal(s, before+2, s.Attachments())
	control.OK("detach", "data", "node1")
	control.OK("delete", named("data"))
}

func secondHolder(s site) {
	control, d := s.attached(), s.on("node1", "")
	s.Share("data-", "node2")
	require.True(s, *control.OK("isattached", named("data"), "node2").Attached)
	require.Contains(s, d.Fails("InUse", "mount", d.Path("m"), named("data")), "node2")
	control.OK("detach", "data", "node2")
	d.Seed()
	control.OK("detach", "data", "node1")
	control.OK("delete", named("data"))
}

func lateChanges(s site) {
	control := s.attached()
	for _, args := range [][]string{{"detach", "data", "node1"}, {"expandvolume", named("data"), "", "2Gi", "1Gi"}, {"delete", named("data")}} {
		if s.Immutable && args[0] == "expandvolume" {
			continue
		}
		before := control.Describe("data")
		s.Inject(clouds.Faults{FailChange: true})
		control.Fails("Unavailable", args...)
		s.RequireStruck(s)
		after := control.Describe("data")
		require.Equal(s, before.Size, after.Size)
		require.Equal(s, before.AttachedTo, after.AttachedTo)
		control.OK(args...)
	}
	require.Zero(s, s.Disks("data-"))
}
