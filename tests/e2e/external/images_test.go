//go:build e2e && soak

package external

import (
	_ "embed"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

//go:embed testdata/agnhost.sh
var agnhost []byte

// importStandIns gives the nodes one small image under the names of those that the specs run. It returns
// the variable that makes the suite use those names.
func importStandIns(t *testing.T, c *cluster.Cluster) (variable string) {
	dir := sandbox.Dir(t)
	registries, archive := filepath.Join(dir, "registries.yaml"), filepath.Join(dir, "stand-in.tar")
	require.NoError(t, os.WriteFile(registries, []byte("promoterE2eRegistry: localhost/stand-in"), 0o644))
	variable = "KUBE_TEST_REPO_LIST=" + registries
	all := harness.Run(t, "env", variable, harness.Program(suiteProgram), "-list-images")
	names := regexp.MustCompile(`localhost/stand-in/(agnhost|busybox|jessie-dnsutils|nginx):\S+`).FindAllString(all, -1)
	require.NotEmpty(t, names, all)

	// The specs for raw devices need GNU dd, and busybox's shell would run its own dd in place of that.
	programs := map[string][]byte{"/agnhost": agnhost}
	addHostProgram(t, programs, "dd", "/bin/dd")
	addHostProgram(t, programs, "bash", "/bin/sh")
	cluster.WriteImage(t, archive, v1.Config{Entrypoint: []string{"/agnhost"}, Cmd: []string{"pause"}}, programs, names...)
	for _, node := range c.Nodes {
		node.Import(t, archive)
	}
	return variable
}

// addHostProgram also adds its libraries.
func addHostProgram(t *testing.T, programs map[string][]byte, name, as string) {
	path, err := exec.LookPath(name)
	require.NoError(t, err)
	programs[as], err = os.ReadFile(path)
	require.NoError(t, err)
	for _, library := range regexp.MustCompile(`/\S+`).FindAllString(harness.Run(t, "ldd", path), -1) {
		programs[library], err = os.ReadFile(library)
		require.NoError(t, err)
	}
}
