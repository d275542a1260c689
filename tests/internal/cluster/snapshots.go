package cluster

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

// StartSnapshotController adds VolumeSnapshots to the cluster, which lacks them until then. It is idempotent.
func (c *Cluster) StartSnapshotController(t testing.TB) {
	t.Helper()
	c.startingSnapshots.Do(func() {
		definitions := "--filename=" + harness.Program("snapshot-crds.yaml")
		_, err := c.Try("", "create", definitions)
		require.NoError(t, err)
		// kubectl fails, rather than waits, on a definition that has no status yet.
		harness.Await(t, func() error { _, err := c.Try("", "wait", "--for=condition=Established", definitions); return err })
		c.daemon(t, harness.Program("snapshot-controller"), "-kubeconfig="+c.Kubeconfig, "-v=3")
	})
}
