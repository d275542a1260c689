//go:build e2e

package model

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const poolName = "local"

// node has its own mount namespace, host name, pool root and CSI servers.
type node struct {
	harness.Driver
	storage
	name string

	// firstDir is the model's number for the first of its directories.
	firstDir   int
	namespaces []*os.File

	// server runs the driver itself. relay has the test run it, with a fault.
	server, relay *csiServer
}

func newNode(t *testing.T, number int, s storage, repository string) *node {
	// The timeout is long, so that a loaded machine does not cause a refusal that the model cannot explain.
	poolText := fmt.Sprintf("backend: %s\ntimeout: 20m\nbackup: {repository: %s, passwordFile: %[2]s/password}\n", s.backend, repository)
	if s.backend == "image" {
		poolText += "settings: {keepFree: 0}\n"
	}
	n := &node{Driver: harness.NewNamedDriver(t, poolName, poolText), storage: s, name: fmt.Sprint("node-", number), firstDir: number * dirsPerNode}
	n.Driver = n.With("PATH=" + filepath.Dir(resticProgram) + ":/usr/bin:/bin")
	n.Argv = []string{harness.Program("stowage-lite")}
	n.makeNamespaces()
	n.do(func() {
		n.mountDisk()
		n.writeFailingTools()
		n.server, n.relay = newCSIServer(n, "server", n.Argv[0]), newCSIServer(n, "relay", n.writeRelay())
	})
	return n
}

// hasSnapshots is also true of exactly those nodes whose volumes are devices.
func (n *node) hasSnapshots() bool { return n.backend == "image" }

func (n *node) dirPath(dir int) string { return n.Path("mounts", strconv.Itoa(dir)) }

// onOwnThread runs a function on a thread that ends with it, and so may change its namespaces.
func onOwnThread(run func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		run()
	}()
	<-done
}

func (n *node) makeNamespaces() {
	onOwnThread(func() {
		require.NoError(n.T, unix.Unshare(unix.CLONE_NEWNS|unix.CLONE_NEWUTS))
		require.NoError(n.T, errors.Join(
			unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""), unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""), unix.Sethostname([]byte(n.name))))
		for _, kind := range []string{"mnt", "uts"} {
			namespace, err := os.Open("/proc/thread-self/ns/" + kind)
			require.NoError(n.T, err)
			n.namespaces = append(n.namespaces, namespace)
		}
	})
	n.stopIfFailed()
	n.T.Cleanup(func() {
		// An attached volume's device would outlive the namespace.
		for _, device := range sandbox.LoopDevices(n.PoolPath()) {
			_ = exec.Command("losetup", "--detach", device).Run() // it may have gone by itself
		}
		for _, namespace := range n.namespaces {
			namespace.Close()
		}
	})
}

// enter runs a function, and any program that it starts, on the node. It may be used from any goroutine.
func (n *node) enter(run func()) {
	onOwnThread(func() {
		err := unix.Unshare(unix.CLONE_FS)
		for _, namespace := range n.namespaces {
			err = errors.Join(err, unix.Setns(int(namespace.Fd()), 0))
		}
		if assert.NoError(n.T, err) {
			run()
		}
	})
}

// do is enter for the test's own goroutine, which stops if the function fails.
func (n *node) do(run func()) {
	n.enter(run)
	n.stopIfFailed()
}

func (n *node) stopIfFailed() {
	if n.T.Failed() {
		n.T.FailNow()
	}
}

// mountDisk gives the pool a filesystem of its own. It is kept in memory, since the test cuts no power.
func (n *node) mountDisk() {
	script := `mkdir "$0" "$1"; mount -t tmpfs tmpfs "$0"; truncate -s 1G "$0/disk"; mkfs.$2 -q "$0/disk"; mount -o loop "$0/disk" "$1"`
	if n.filesystem == "tmpfs" {
		script = `mkdir "$1"; mount -t tmpfs tmpfs "$1"`
	}
	harness.Run(n.T, "sh", "-ec", script, n.Path("memory"), n.Root, n.filesystem)
}

// failingTool stands in for a tool. It creates the file $HIT, and fails after the tool's work if $LATE is set.
const failingTool = `#!/bin/sh
[ "$1" = version ] || [ "$1" = snapshots ] && exec %[1]s "$@"
: >"$HIT"
[ -z "$LATE" ] || %[1]s "$@"
echo 'Input/output error' >&2; exit 8
`

func (n *node) writeFailingTools() {
	for _, tool := range []string{"mkfs.ext4", "e2fsck", "resize2fs", resticProgram} {
		path, err := exec.LookPath(tool)
		require.NoError(n.T, err)
		n.WriteFile("tools/"+filepath.Base(tool), fmt.Sprintf(failingTool, path))
	}
}
