package kernel

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// These tests run alone, since a copy of the mount table would hold other tests' volumes.

// container is a process in a mount namespace of its own, which lasts until the test ends.
type container struct {
	driver
	pid string
}

// startContainer runs a script in the test's directory, and then waits under the given command line.
func startContainer(d driver, script string, argv ...string) container {
	cmd := exec.Command("unshare", append([]string{"--mount", "bash", "-ec", script + `
		exec -a "$0" bash -c ': >started; read -r _' bash "$@"`}, argv...)...)
	cmd.Dir, cmd.Stderr = d.Dir, os.Stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(d.T, err)
	require.NoError(d.T, cmd.Start())
	d.T.Cleanup(func() {
		require.NoError(d.T, stdin.Close())
		_ = cmd.Wait()
	})
	awaitFile(d.T, d.Path("started"))
	pid := strconv.Itoa(cmd.Process.Pid)
	return container{driver{d.Under("/usr/bin/nsenter", "--mount", "--target="+pid)}, pid}
}

// path is one of the container's, as seen from outside.
func (c container) path(inside string) string { return filepath.Join("/proc", c.pid, "root", inside) }

// kindNode is what the runtime does to /dev, and what kind does to /sys in images/base/files/usr/local/bin/entrypoint.
const kindNode = `mkdir dev; mount -t tmpfs tmpfs dev; cp -a /dev/null /dev/loop-control dev; mount --bind dev /dev
	mount -o remount,bind,ro /sys`

func TestAnImageMountsOnANodeThatIsAContainer(t *testing.T) {
	d := newLonePatient(t, imagePool)
	d.Text("gc") // removes the spare, which refuses discards already
	node := startContainer(d, kindNode, "systemd")
	dir := node.Mount("m", named("data"))
	require.Equal(t, "precious", run(t, "cat", node.path(dir+"/file")))
	device := filepath.Base(sandbox.LoopDevices(d.Dir)[0])
	require.Equal(t, []string{"warning discards"}, node.Doctor())

	size, image := d.Describe("data").Size, d.image()
	run(t, "nsenter", "--mount", "--target="+node.pid, "fstrim", dir)
	require.Less(t, allocated(t, image), size)
	node.Text("gc")
	require.GreaterOrEqual(t, allocated(t, image), size)

	node.Unmount(dir)
	require.NoDirExists(t, "/sys/block/"+device)
	require.Equal(t, "loop-control\nnull\n", run(t, "ls", node.path("/dev")))
	d.RequireSeed()
}

func TestASpareIsReusedAndRemovedFromAContainerThatLacksItsFile(t *testing.T) {
	d := newLonePatient(t, imagePool)
	spare := d.spare()
	node := startContainer(d, kindNode+"; mount -o remount,bind,rw /sys", "systemd")
	dir := node.Mount("m", named("data"))
	require.Equal(t, []string{spare}, sandbox.LoopDevices(d.PoolPath()))
	node.Unmount(dir)
	require.Equal(t, spare, d.spare())
	require.NoError(t, os.Remove(node.path(spare)))
	node.Text("gc")
	requireRemoved(t, spare)
	require.Equal(t, "loop-control\nnull\n", run(t, "ls", node.path("/dev")))
}

func TestALoopDeviceThatCannotBeOpenedIsRemovedAgain(t *testing.T) {
	d := newLonePatient(t, imagePool)
	dir := d.Mount("m", named("data"))
	device := filepath.Base(sandbox.LoopDevices(d.Dir)[0]) // which follows from the image's inode
	d.Unmount(dir)
	d.Text("gc") // removes the spare
	node := startContainer(d, kindNode+"; mount -o remount,bind,ro /dev", "systemd")
	for _, args := range [][]string{{"mount", dir, named("data")}, {"attach", named("data"), "node"}} {
		require.Contains(t, node.Fails("Unavailable", args...), "cannot set up a loop device")
		require.NoDirExists(t, "/sys/block/"+device, args[0])
	}
}

// Talos gives its kubelet a few of the node's directories, in internal/app/machined/pkg/system/services/kubelet.go.
func TestTheInstallerRefusesWhatAKubeletInAContainerCannotSee(t *testing.T) {
	for _, hidden := range []string{"plugins", "root", "unrelated"} {
		t.Run(hidden, func(t *testing.T) {
			d := newLoneDriver(t, dirPool)
			run(t, "mkdir", d.Path("plugins"), d.Root, d.Path("unrelated"))
			startContainer(d, "mount -t tmpfs tmpfs "+hidden, "/usr/local/bin/kubelet", "--volume-plugin-dir="+d.Path("plugins"))
			if hidden == "unrelated" {
				require.Contains(t, d.Text("install"), "is installed")
				require.NotContains(t, d.Doctor(), "fault installation")
				return
			}
			require.Regexp(t, "container .* "+d.Path(hidden), d.Fails("Unavailable", "install", "-o", "json"))
			require.Empty(t, strings.Fields(run(t, "find", d.Path("plugins"), d.Root, "-mindepth", "1")))
			said, _ := harness.Try(d.Command("doctor"))
			require.Regexp(t, "fault: installation: .*container .* "+d.Path(hidden), said)
		})
	}
}
