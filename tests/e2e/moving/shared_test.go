//go:build e2e && soak

package moving

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/servers"
)

func TestAClaimMovesIntoASharedPoolAndOut(t *testing.T) {
	r := newRig(t, "sharing")
	r.install("name: shared\n" + servers.GetGluster(t).Pool("volume: gv0"))
	from, to := r.startWriter("app")

	r.stowage("move", "app", "--to-class", "stowage-shared", "--stop")
	require.Equal(t, "stowage/shared", r.Get("pv/"+r.Bound("app"), "{.spec.flexVolume.driver}{.spec.nodeAffinity}{.metadata.annotations.stowage/node}"))
	r.awaitWrites("app", from)
	_, err := r.try("move", "app", "--to-node", to.Name)
	require.ErrorContains(t, err, "on no one node")

	r.stowage("move", "app", "--to-class", "stowage-fast", "--to-node", to.Name, "--stop")
	r.awaitWrites("app", to)
	r.requireWhole("app", "app")
	r.requireOnly("app", to)
	require.Empty(t, from.Driver(t, "shared").Names())
}
