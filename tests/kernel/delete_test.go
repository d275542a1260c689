package kernel

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/sandbox"
)

func (d driver) dataDir() string { return filepath.Join(filepath.Dir(d.entryFile()), "data") }

// These run alone, since a copy of the mount table would hold other tests' volumes.
func TestAVolumeInAnotherMountNamespaceIsNotDeleted(t *testing.T) {
	for name, hold := range map[string]func(driver) (release func()){
		"a container": func(d driver) func() {
			container := exec.Command("unshare", "--mount", "sh", "-c", `: >"$0"; exec sleep 600`, d.Path("started"))
			require.NoError(d.T, container.Start())
			awaitFile(d.T, d.Path("started"))
			return func() {
				require.NoError(d.T, container.Process.Kill())
				_ = container.Wait()
			}
		},
		"a process in a detached mount": func(d driver) func() {
			run(d.T, "sh", "-ec", `mkdir "$1"; mount --bind "$0" "$1"`, d.Path("m"), d.Path("bound"))
			release := holdOpen(d.T, d.Path("bound"))
			require.NoError(d.T, unix.Unmount(d.Path("bound"), unix.MNT_DETACH))
			return release
		},
		"a namespace with no process": func(d driver) func() {
			pinned := d.mountTmpfs(d.Path("pinned"), "") + "/namespace"
			// On one processor, since the kernel pins only a namespace with a later number than ours, and each processor has its own numbers.
			run(d.T, "sh", "-ec", `mount --make-private "${0%/*}"; : >"$0"; for cpu in $(seq 0 $(($(nproc) - 1))); do taskset -c $cpu unshare --mount="$0" true && exit; done; exit 1`, pinned)
			return func() { require.NoError(d.T, unix.Unmount(pinned, 0)) }
		},
	} {
		for _, poolText := range []string{imagePool, dirPool} {
			t.Run(name, func(t *testing.T) {
				d := newLoneDriver(t, poolText)
				d.Seed()
				dir := d.Mount("m", named("data"))
				release := hold(d)
				d.Unmount(dir)
				d.Fails("InUse", "delete", named("data"))
				release()
				d.RequireSeed()
				d.OK("delete", named("data"))
			})
		}
	}
}

func TestAnImageThatIsMountedByHandIsNeitherDeletedNorMountedAgain(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	run(t, "sh", "-ec", `mkdir "$1"; mount -o loop "$0" "$1"`, d.image(), d.Path("by-hand"))
	require.Contains(t, d.Fails("InUse", "delete", named("data")), "did not set up")
	d.Fails("InUse", "mount", d.Path("m"), named("data"))
	run(t, "umount", d.Path("by-hand"))
	d.RequireSeed()
}

func TestATreeOfAnyDepthIsDeleted(t *testing.T) {
	d := newDriver(t, dirPool)
	d.Seed()
	run(t, "sh", "-ec", `cd "$0"; mkdir -p $(printf 'nested/%.0s' $(seq 3000))`, d.dataDir())
	d.Under("/usr/bin/prlimit", "--nofile=64").OK("delete", named("data"))
	require.Empty(t, run(t, "ls", "-A", d.PoolPath("volumes")))
}

func TestADeleteThatCannotFinishSaysWhyAndIsNotForgotten(t *testing.T) {
	sandbox.Need(t, "chattr")
	d := newPatient(t, dirPool)
	run(t, "sh", "-ec", `cd "$0"; mkdir a z; : >a/stuck; : >z/other; chattr +i a/stuck`, d.dataDir())
	require.Regexp(t, `data/a/stuck".*chattr`, d.Fails("Denied", "delete", named("data")))
	for _, args := range [][]string{{"delete", named("data")}, {"rm", "data"}, {"gc"}, {"provision", named("data", "size", "4Mi")}} {
		said, err := d.Command(args...).CombinedOutput()
		require.Error(t, err)
		require.Contains(t, string(said), "a/stuck")
	}
	require.Equal(t, []string{"warning debris"}, d.Doctor())
	require.Regexp(t, "^[^\n]*/stuck\n$", run(t, "find", d.PoolPath("volumes"), "-type", "f"), "all else has gone")
	run(t, "find", d.PoolPath("volumes"), "-name", "stuck", "-exec", "chattr", "-i", "{}", ";")
	d.Text("gc")
	require.Empty(t, d.Doctor())
}
