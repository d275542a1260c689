//go:build e2e

// Package lvm tests the lvm backend against the real program and the kernel's
// device mapper. Each test boots a guest, which is emulated, and so is slow.
package lvm

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const (
	// The hyphen is there because the kernel's name for a device doubles it.
	thick = "backend: lvm\nsettings: {volumeGroup: node-vg}\n"
	thin  = "backend: lvm\nsettings: {volumeGroup: node-vg, thinPool: thin}\n"

	// makeGroup leaves lvm.conf at its defaults. With no udev, the tests' own commands need lvm to make device files.
	makeGroup = `mount -t tmpfs tmpfs /etc/lvm; export DM_DISABLE_UDEV=1 LVM_SUPPRESS_FD_WARNINGS=1
		vgcreate -qq node-vg /dev/vdb; lvcreate -qq --type thin-pool --name thin --size 512m node-vg
	`
)

var (
	named = harness.Named
	pools = map[string]string{"thick": thick, "thin": thin}
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "e2e-programs")})
}

// ranInGuest runs the calling test in a guest that has node-vg on /dev/vdb, and two blank disks. There it reports false.
func ranInGuest(t *testing.T, env ...string) bool {
	if guest.Inside() {
		return false
	}
	t.Parallel()
	sandbox.Need(t, "lvm", "thin_check")
	guest.Rerun(t, guest.Options{
		Modules: []string{"dm_thin_pool", "dm_snapshot", "xfs"}, Disks: []string{"2G", "256M", "256M"}, Setup: makeGroup, Env: env,
	})
	return true
}

func newDriver(t *testing.T, poolText string) harness.Driver {
	d := harness.NewDriver(t, poolText)
	d.Argv = []string{harness.Program("stowage-lite")}
	return d
}

// shell requires a script to succeed in the driver's directory, and returns what it printed.
func shell(d harness.Driver, script string) string {
	d.T.Helper()
	return harness.Run(d.T, "env", "-C", d.Dir, "sh", "-ec", script)
}

func logicalVolume(d harness.Driver, name string) string {
	return "stowage." + backends.Key(d.Pool, name)
}

// logicalVolumes returns the names of those that the pool has in any group, drafts included.
func logicalVolumes(d harness.Driver) []string {
	d.T.Helper()
	return strings.Fields(harness.Run(d.T, "lvs", "--noheadings", "--options", "lv_name", "@stowage.pool="+d.Pool))
}

type space struct {
	Total, Free, Largest   int64
	ThinData, ThinMetadata float64
	Device                 string
}

func measure(d harness.Driver) (s space) {
	d.T.Helper()
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("df", "-o", "json")), &s))
	return s
}

// refusal requires a command for people to fail, and returns what it printed.
func refusal(d harness.Driver, args ...string) string {
	d.T.Helper()
	output, err := d.Command(args...).CombinedOutput()
	require.Error(d.T, err, "%q: %s", args, output)
	return string(output)
}
