//go:build e2e

// Package chart tests the Helm chart, the manifests and the alerts. It needs neither root nor a cluster.
package chart

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const chartDir = "../../../install/chart"

// objects holds parsed objects by "Kind/name".
type objects map[string]map[string]any

func write(t *testing.T, text string) string {
	file := filepath.Join(t.TempDir(), "file.yaml")
	require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
	return file
}

// helm runs with an empty home, so that it cannot find the user's cluster.
func helm(t *testing.T, args ...string) (string, error) {
	program := harness.Tool("helm/bin/helm")
	sandbox.Need(t, program)
	cmd := exec.Command(program, args...)
	cmd.Env = []string{"HOME=" + t.TempDir()}
	return harness.Try(cmd)
}

func template(t *testing.T, values string, flags ...string) (string, error) {
	return helm(t, append([]string{"template", "stowage", chartDir, "--values", write(t, values)}, flags...)...)
}

// manifests takes the pools as one line of YAML each.
func manifests(t *testing.T, pools []string, flags string) (string, error) {
	program := harness.Program("stowage-kube")
	sandbox.Need(t, program)
	args := append([]string{"manifests"}, strings.Fields(flags)...)
	for _, text := range pools {
		args = append(args, "--pool", write(t, text))
	}
	return harness.Try(exec.Command(program, args...))
}

func withPools(values string, pools []string) string {
	if len(pools) == 0 {
		return values
	}
	return "pools: [" + strings.Join(pools, ", ") + "]\n" + values
}

func chartObjects(t *testing.T, values string, flags ...string) objects {
	text, err := template(t, values, flags...)
	require.NoError(t, err)
	return parse(t, text)
}

func parse(t *testing.T, text string) objects {
	found := objects{}
	for document := range strings.SplitSeq(text, "\n---\n") {
		var object map[string]any
		require.NoError(t, yaml.UnmarshalStrict([]byte(document), &object), document)
		id := field[string](t, object, "kind") + "/" + field[string](t, object, "metadata", "name")
		require.NotContains(t, found, id)
		found[id] = object
	}
	return found
}

func field[T any](t *testing.T, value any, path ...string) T {
	t.Helper()
	for _, key := range path {
		parent, _ := value.(map[string]any)
		value = parent[key]
	}
	typed, ok := value.(T)
	require.True(t, ok, "%v is %#v", path, value)
	return typed
}

// decode refuses a field that T does not have.
func decode[T any](t *testing.T, object any) (typed T) {
	t.Helper()
	require.NotNil(t, object)
	require.NoError(t, yaml.UnmarshalStrict([]byte(toYAML(t, object)), &typed))
	return typed
}

func toYAML(t *testing.T, value any) string {
	text, err := yaml.Marshal(value)
	require.NoError(t, err)
	return string(text)
}
