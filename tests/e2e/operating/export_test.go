//go:build e2e

package operating

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

// requireExports is part of another test, since installing takes most of the time.
func requireExports(o operator, node *cluster.Node, by func(operator, ...string) []string) {
	t, dir := o.T, o.T.TempDir()
	pv := o.start("files", "stowage-snaps", "64Mi", pod{Node: node.Name})
	o.Exec("files", "head -c 40000000 /dev/urandom >/data/large") // more than the buffers on the way can hold
	sum := strings.Fields(o.Exec("files", "md5sum /data/large"))[0]
	for _, name := range []string{"files.tar", "files.tar.gz", "files.tar.zst"} {
		file := filepath.Join(dir, name)
		require.Contains(t, o.stowage(by(o, "export", "pvc/files", file)...), "from a copy of one instant")
		require.Equal(t, sum+"  -", harness.Run(t, "tar", "-xf", file, "--to-command=md5sum", "--wildcards", "*large"))
	}
	hasEnded := func() error {
		_, err := node.Try("! grep /jobs/ /proc/self/mountinfo && ! pgrep -a -f '^/stowage .* export'")
		return err
	}
	_, err := o.Stowage(by(o, "export", "files", "/dev/full")...)
	require.ErrorContains(t, err, "no space left")
	harness.Await(t, hasEnded)

	// A reader that has stopped keeps the export running on the node, until the command ends in one of these ways.
	for _, signal := range []os.Signal{syscall.SIGINT, syscall.SIGKILL} {
		export := o.Command(harness.Program("stowage-kube"), by(o, "export", "files", "-")...)
		tar, err := export.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, export.Start())
		_, err = io.ReadFull(tar, make([]byte, 512))
		require.NoError(t, err)
		require.Error(t, hasEnded())
		require.NoError(t, export.Process.Signal(signal))
		_, _ = io.Copy(io.Discard, tar)
		require.Error(t, export.Wait())
		harness.Await(t, hasEnded)
	}
	o.Delete("pod/files", "pvc/files")
	o.AwaitGone("pv/" + pv)
}
