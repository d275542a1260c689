package agent

import (
	"testing"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/backends"
)

// By it a cloud's backend checks that the machine can take the disk.
func TestTheDriverOfASharedPoolIsToldTheSelectedNode(t *testing.T) {
	f, claim := newFixture(t, backends.OneNode, succeeding), newClaim("data", "16Mi")
	_, _, err := f.Provision(t.Context(), controller.ProvisionOptions{PVName: f.volumeName(claim), PVC: claim, StorageClass: f.class, SelectedNodeName: "node1"})
	require.NoError(t, err)
	require.Contains(t, f.calls()[0], `"kubernetes.io/claim.node":"node1"`)
}
