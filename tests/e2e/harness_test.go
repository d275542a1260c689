//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
)

// Most tests here go on to check what a deletion left, so a Delete that returned early would make them flaky.
func TestDeleteWaitsForTheObjectsAndNotForTheirSuccessors(t *testing.T) {
	t.Parallel()
	ns := cluster.Get(t).Namespace(t, "deleting")
	const configMap = "{apiVersion: v1, kind: ConfigMap, metadata: {name: %s, finalizers: [example.com/hold]}}"
	const release = `--patch={"metadata": {"finalizers": null}}`
	ns.Apply(fmt.Sprintf(configMap, "first"), fmt.Sprintf(configMap, "last"))
	deleted := make(chan struct{})
	go func() {
		defer close(deleted)
		ns.Delete("configmap/first", "configmap/last")
	}()
	for _, name := range []string{"first", "last"} {
		ns.AwaitOutput(".", "get", "configmap/"+name, "-o=jsonpath={.metadata.deletionTimestamp}")
		select {
		case <-deleted:
			require.Fail(t, "Delete returned while a finalizer held "+name)
		default:
		}
		ns.Kubectl("patch", "configmap/"+name, "--type=merge", release)
		ns.Apply(fmt.Sprintf(configMap, name))
	}
	<-deleted
	require.Empty(t, ns.StartDeleting("pods", "--all"))
}
