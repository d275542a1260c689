package kernel

import (
	"os"
	"os/exec"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestAFailedFilesystemIsNotHandedToANewPod(t *testing.T) {
	onBothFilesystems(t, func(t *testing.T, d driver, fsType string, size int64) {
		d.Seed("size", itoa(size), "fsType", fsType)
		d.OK("provision", named("other", "size", "4Mi"))
		failures := map[string]func(dir string){
			"shut its filesystem down": func(dir string) { shutDown(t, dir) },
			"become read-only": func(dir string) {
				run(t, "sh", "-ec", `mkdir -p "$1"; mount --bind "$0" "$1"; mount -o remount,ro "$1"; umount "$1"`, dir, d.Path("aside"))
			},
			"is frozen": func(dir string) { freeze(t, dir) },
		}
		if fsType == "ext4" {
			failures["has errors"] = func(dir string) {
				run(t, "sh", "-ec", `echo test >/sys/fs/ext4/$(basename $(findmnt -no SOURCE "$0"))/trigger_fs_error`, dir)
				harness.Await(t, func() error {
					return exec.Command("sh", "-c", `sync -f "$0"; dumpe2fs -h "$1" | grep 'with errors'`, dir, d.image()).Run()
				})
			}
		}
		for cause, fail := range failures {
			dir := d.Mount("first", named("data"))
			fail(dir)
			require.Contains(t, d.Fails("Unavailable", "mount", d.Path("second"), named("data")), cause)
			require.Contains(t, d.Doctor(), "fault filesystem", cause)
			d.Unmount(d.Mount("other", named("other")))
			d.Unmount(dir)
			// A check that was waiting for the thaw may hold the device for a moment.
			harness.Await(t, func() error { return exec.Command("test", "-z", strings.Join(sandbox.LoopDevices(d.Root), "")).Run() })
			requireWritable(t, d.Mount("second", named("data")))
			d.Unmount(d.Path("second"))
			d.RequireSeed()
		}
	})
}

func TestAVolumeThatWasUnmountedFrozenIsThawedForItsNextPod(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir := d.Mount("m", named("data"))
	run(t, "fsfreeze", "--freeze", dir)
	require.NoError(t, unix.Unmount(dir, 0))
	requireWritable(t, d.Mount("next", named("data")))
	d.Unmount(d.Path("next"))
}

func TestALockedVolumeHoldsUpNeitherGCNorDoctor(t *testing.T) {
	d := newPatient(t, imagePool)
	d.OK("provision", named("a-busy", "size", "4Mi"))
	busy, _ := startStopped(d, "recorded", "mount", d.Path("busy"), named("a-busy"))
	run(t, "umount", d.Mount("m", named("data")))

	said, err := d.withTimeout("3s").Command("gc").CombinedOutput()
	require.Error(t, err)
	require.Regexp(t, "leftovers of data-.*\n.*a-busy-", string(said))
	require.Equal(t, []string{"warning busy"}, d.withTimeout("8s").Doctor())
	require.NoError(t, busy.Process.Signal(unix.SIGCONT))
	require.NoError(t, busy.Wait())
	d.Unmount(d.Path("busy"))
}

func TestNothingPrintedCanDriveATerminal(t *testing.T) {
	d := newDriver(t, imagePool).offline()
	const nasty = "\x1b]0;title\a\u009b2J\u202e\x7f\r\nforged"
	d.OK("provision", named("data", "size", "4Mi", "kubernetes.io/claim", "shop/"+nasty))
	dir := d.Mount("m"+nasty, named("data"))
	fill(t, dir+"/filler")
	d.OK("provision", named("growing", "size", "4Mi"))
	d.OK("expandvolume", named("growing"), "", "8Mi", "4Mi")
	complaining := d.WithTool("resize2fs", "printf '\\033[2J\\233' >&2; exit 1")

	var all string
	for _, args := range [][]string{{"ls"}, {"describe", "data"}, {"doctor", "--fix"}, {"rm", "data"}, {"describe", "existing:" + nasty}} {
		for _, format := range []string{"text", "json"} {
			said, _ := complaining.Command(append(args, "-o", format)...).CombinedOutput()
			all += string(said)
		}
	}
	all += d.Call("delete", named("data")).Output
	log, err := os.ReadFile(d.PoolPath("stowage.log"))
	require.NoError(t, err)
	require.Contains(t, all, `shop/\x1b]0;title`)
	require.NotContains(t, all+string(log), "\nforged")
	require.False(t, strings.ContainsFunc(all+string(log), func(r rune) bool { return r != '\n' && r != '\t' && !unicode.IsGraphic(r) }), "%q", all)
	require.Equal(t, "shop/"+nasty, d.Describe("data").Claim, "JSON keeps the text itself")
	d.Unmount(dir)
}
