//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/manual"
	"stowage/tests/sandbox"
)

func TestTheAPIServerAcceptsTheManualsObjects(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "manual")
	i.StartSnapshotController(t)
	objects := manual.Examples(t, "yaml", "apiVersion: ")

	dir := sandbox.Dir(t)
	for name, text := range map[string]string{"fast": manual.Examples(t, "yaml", "name: fast\n")[0], "bulk": "name: bulk\nbackend: dir"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name+".yaml"), []byte(text), 0o644))
	}
	for _, example := range manual.Examples(t, "sh", "stowage-kube (manifests|class) ") {
		command, _, _ := strings.Cut(example, "|")
		shell := exec.Command("sh", "-c", harness.Program("")+"/"+command)
		shell.Dir = dir
		printed, err := shell.Output()
		require.NoError(t, err, example)
		objects = append(objects, string(printed))
	}
	for _, object := range objects {
		_, err := i.Cluster.Try(object, "apply", "--dry-run=server", "--validate=strict", "--filename=-")
		require.NoError(t, err, object)
	}
}

func TestTheREADMEsVolumeServesAPod(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "readme")
	_, source, _ := strings.Cut(manual.Examples(t, "yaml", "volumes:")[0], "- name: data\n")
	i.Run(cluster.Pod{Name: "app", Node: "node1", Volume: strings.TrimSpace(source)})
	require.InDelta(t, 1024, i.MebibytesIn("app"), 100)
	i.Delete("pod/app")
	harness.Await(t, func() error {
		_, err := harness.Try(i.Nodes[0].Driver(t, "local").Command("rm", "readme/data"))
		return err
	})
}
