package kernel

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// newPatient is an installed pool with the volume "data", in which doctor finds nothing.
func newPatient(t *testing.T, poolText string) driver {
	t.Parallel()
	return newLonePatient(t, poolText)
}

func newLonePatient(t *testing.T, poolText string) driver {
	sandbox.Need(t, "mkfs.xfs")
	d := newLoneDriver(t, poolText)
	d.onDisk("256M", "mkfs.ext4")
	d = driver{d.With("STOWAGE_PLUGIN_DIR=" + d.Path("plugins"))}
	d.Text("install")
	d.Seed()
	require.Empty(t, d.Doctor())
	return d
}

// hiding runs the driver where files are empty, and directories too.
func hiding(d driver, paths ...string) harness.Driver {
	return d.Under("/usr/bin/unshare", "--mount", "/bin/sh", "-ec", `for path in $0; do
		if [ -d $path ]; then mount -t tmpfs none $path; elif [ -e $path ]; then mount --bind -o nodev /dev/null $path; fi; done; exec "$@"`, strings.Join(paths, " "))
}

func TestDoctorMendsWhatIsSafeToMend(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		check   string
		provoke func(driver)
	}{
		"a killed mount":   {"records", func(d driver) { d.KillAt("staged", "mount", d.Path("m"), named("data")) }},
		"a vanished mount": {"records", func(d driver) { run(d.T, "umount", d.Mount("m", named("data"))) }},
		"a leaked device":  {"loop-devices", func(d driver) { run(d.T, "losetup", "--find", d.image()) }},
		"a hole":           {"reservations", func(d driver) { run(d.T, "fallocate", "--punch-hole", "-o", "12M", "-l", "2M", d.image()) }},
		"growth":           {"growth", func(d driver) { d.OK("expandvolume", named("data"), "", "32Mi", "16Mi") }},
	} {
		t.Run(name, func(t *testing.T) {
			d := newPatient(t, imagePool)
			c.provoke(d)
			for range 2 {
				require.Equal(t, []string{"fault " + c.check + " fixable"}, d.Doctor())
			}
			require.Equal(t, []string{"fixed " + c.check + " fixable"}, d.Doctor("--fix"))
			require.Empty(t, d.Doctor())
			d.RequireNoLeftovers()
			require.GreaterOrEqual(t, allocated(t, d.image()), d.Describe("data").Size)
			d.RequireSeed()
		})
	}
}

func TestDoctorExaminesTheInstallation(t *testing.T) {
	d := newPatient(t, imagePool)
	installed := d.Path("plugins", "stowage~local")
	for want, provoke := range map[string]func(){
		"fault: installation: .* not installed":     func() { require.NoError(t, os.RemoveAll(installed)) },
		"fault: installation: .* does not run":      func() { require.NoError(t, os.Chmod(installed+"/local", 0o644)) },
		"fault: installation: .* pool is broken":    func() { d.WriteFile("plugins/stowage~local/pool.yaml", "name: [") },
		"warning: installation: .* has version 0.1": func() { d.WriteFile("plugins/stowage~local/local", "#!/bin/sh\necho '{\"version\": \"0.1\"}'") },
		"warning: installation: .* backend dir": func() {
			d.WriteFile("plugins/stowage~local/pool.yaml", "name: local\nbackend: dir\nroot: "+d.Path("elsewhere"))
		},
	} {
		provoke()
		output, _ := d.Command("doctor").Output()
		require.Regexp(t, "^"+want+".*\n  To repair it, run `stowage --pool \\S+ install`", string(output))
		d.Text("install")
		require.Empty(t, d.Doctor())
	}
	require.Equal(t, []string{"fault pool"}, d.With("STOWAGE_POOL="+d.WriteFile("typo.yaml", "name: local\nbackend: imag")).Doctor())
}

func TestDoctorNamesWhatTheNodeLacks(t *testing.T) {
	d := newLonePatient(t, imagePool) // its copies of the mount table would hold other tests' volumes
	tool := func(name string) string {
		path, err := exec.LookPath(name)
		require.NoError(t, err)
		return path
	}
	require.Equal(t, []string{"fault tools", "warning tools"}, hiding(d, tool("resize2fs"), tool("xfs_growfs")).Doctor())
	require.Equal(t, []string{"fault kernel"}, hiding(d, "/dev/loop-control").Doctor())
	require.Equal(t, []string{"fault kernel", "warning kernel"}, hiding(d, "/proc/filesystems", "/sys/module", "/lib/modules").Doctor())
	require.Equal(t, []string{"fault kernel"}, d.Under("/usr/bin/setpriv", "--reuid=65534").Doctor())
}

func TestDoctorNeverRemovesData(t *testing.T) {
	d := newPatient(t, imagePool)
	volumes := func() []string {
		found, _ := filepath.Glob(d.PoolPath("volumes", "*", "image"))
		return found
	}
	dir := d.Mount("pods/uid/volumes/stowage~local/scratch", fromPod("shop", "scratch", "size", "4Mi", "ephemeral", "true"))
	require.NoError(t, unix.Unmount(dir, 0))
	require.NoError(t, os.RemoveAll(d.Path("pods/uid")))
	d.KillAt("volume-withdrawn", "delete", named("data"))
	require.Subset(t, d.Doctor("--fix"), []string{"warning records", "warning debris"})
	require.Len(t, volumes(), 2)
	d.Text("gc")
	require.Empty(t, volumes())

	// A device has the only copy of an image that somebody removed.
	d.Seed()
	image, device := d.image(), d.OK("attach", named("data"), "node").Device
	require.NoError(t, os.Remove(image))
	require.Equal(t, []string{"fault loop-devices", "fault volumes"}, d.Doctor("--fix"))
	run(t, "sh", "-ec", `cp "$0" "$1"; losetup --detach "$0"`, device, image)
	d.OK("detach", "data", "node")
	d.Doctor("--fix")
	d.RequireSeed()
}

func TestDoctorTellsOfDamageAndLowSpace(t *testing.T) {
	d := newPatient(t, imagePool)
	dir := d.Mount("m", named("data"))
	fill(t, dir+"/filler")
	require.Equal(t, []string{"warning space"}, d.Doctor())
	require.NoError(t, os.Remove(dir+"/filler"))

	var pool struct{ Free int64 }
	require.NoError(t, json.Unmarshal([]byte(d.Text("df", "-o", "json")), &pool))
	run(t, "fallocate", "-l", fmt.Sprint(pool.Free-4*mebibyte), d.Root+"/neighbour")
	require.Equal(t, []string{"warning space"}, d.Doctor())
	run(t, "fallocate", "-l", fmt.Sprint(pool.Free), d.Root+"/neighbour")
	require.Equal(t, []string{"fault space"}, d.Doctor())
	require.NoError(t, os.Remove(d.Root+"/neighbour"))

	entry := filepath.Join(filepath.Dir(d.image()), "volume.json")
	records, _ := filepath.Glob(d.PoolPath("records", "*", "*"))
	for _, file := range append(records, entry) {
		require.NoError(t, os.Truncate(file, 10))
	}
	require.Equal(t, []string{"fault records", "fault storage"}, d.Doctor("--fix"))
	d.Unmount(dir)
}

func TestAPoolThatDemandsAQuotaRefusesWithoutOne(t *testing.T) {
	d := newPatient(t, dirPool)
	require.False(t, d.OK("init").Capabilities["supportsMetrics"])
	require.Contains(t, d.Text("describe", "data"), "(not enforced)")
	strict := d.With("STOWAGE_POOL=" + d.WriteFile("strict.yaml", "name: local\nbackend: dir\nsettings: {quota: true}"))
	require.Contains(t, strict.Fails("Unavailable", "provision", named("new", "size", "1Mi")), "prjquota")
	require.Equal(t, []string{"fault quota"}, strict.Doctor())
	require.Equal(t, []string{"data"}, strict.Names())
	strict.RequireSeed()
}

func TestCompletionOffersVerbsCommandsAndFlags(t *testing.T) {
	d := newDriver(t, "")
	script := d.WriteFile("completion", d.Text("completion", "bash"))
	offered := func(words ...string) []string {
		return strings.Fields(run(t, slices.Concat([]string{"bash", "-c",
			`. "$0"; COMP_WORDS=(stowage "$@"); COMP_CWORD=$#; _stowage; echo "${COMPREPLY[@]}"`, script}, words)...))
	}
	require.ElementsMatch(t, []string{"unmount", "unmountdevice", "uninstall"}, offered("un"))
	require.Equal(t, []string{"create"}, offered("--pool", "snapshot", "snapshot", "c"))
	require.Equal(t, []string{"--fix"}, offered("doctor", "--f"))
	require.Empty(t, offered("--pool", ""), "the shell then offers files")
	d.Fails("Invalid", "completion", "-o", "json", "csh")
}

func TestDoctorWarnsOfAKernelThatCannotRefuseDiscards(t *testing.T) {
	d := newPatient(t, imagePool)
	// It changes only the version that the kernel reports.
	old := d.Under("/usr/bin/setarch", "--uname-2.6")
	require.Contains(t, old.Doctor(), "warning discards")
	thin := d.WriteFile("thin.yaml", "name: local\nbackend: image\nsettings: {keepFree: 0, thin: true}")
	require.NotContains(t, old.With("STOWAGE_POOL="+thin).Doctor(), "warning discards")
}
