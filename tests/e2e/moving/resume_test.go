//go:build e2e

package moving

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
)

func TestACopyIsNotTrustedOnceItsSourceHasBeenUsed(t *testing.T) {
	t.Parallel()
	r := newRig(t, "shop")
	from, to := r.startWriter("db")
	source := r.Bound("db")
	r.killAt("committed", "move", "db", "--to-node", to.Name, "--stop")

	// Someone mends the lost claim by hand.
	r.Kubectl("patch", "pv", source, "--patch", fmt.Sprintf(`{"spec": {"claimRef": {"uid": %q}}}`, r.Get("pvc/db", "{.metadata.uid}")))
	r.Kubectl("annotate", "pvc", "db", "mended=yes")
	r.Kubectl("scale", "deployment/db", "--replicas=1")
	r.awaitWrites("db", from)

	r.example("kubectl stowage move db")
	r.awaitWrites("db", r.Nodes[1])
	r.requireWhole("db", "db")
	r.requireOnly("db", r.Nodes[1])
}

func TestARunThatWasTakenOverHarmsNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, "asleep")
	_, to := r.startWriter("app")
	move := []string{"move", "app", "--to-node", to.Name, "--stop"}
	asleep := r.start("stop:move-copied", move...)
	harness.AwaitStopped(t, asleep.Process.Pid)
	r.stowage(move...)
	r.awaitWrites("app", to)

	asleep.signal(unix.SIGCONT)
	require.Error(t, asleep.Wait())
	require.Contains(t, asleep.said(), "another run has taken this move over")
	r.awaitWrites("app", to)
	r.requireWhole("app", "app")
	r.requireOnly("app", to)
}

func TestACopyThatIsLostAfterAKillIsMadeAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, "lost")
	from, to := r.startWriter("gap")
	r.Kubectl("label", "pvc", "gap", "team=a")
	r.killAt("claim-deleted", "move", "gap", "--to-node", to.Name, "--stop")
	copied := r.Kubectl("get", "pv", "--selector=!stowage/move", `-o=jsonpath={.items[?(@.spec.claimRef.name=="gap")].metadata.name}`)
	to.Driver(t, "fast").OK("delete", harness.Named(copied))

	require.Contains(t, r.stowage("move", "gap", "--to-node", from.Name), "already")
	r.awaitWrites("gap", from)
	r.requireWhole("gap", "gap")
	r.requireOnly("gap", from)
	require.Equal(t, "a", r.Get("pvc/gap", "{.metadata.labels.team}"))
}
