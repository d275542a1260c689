package agent

import (
	"context"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/flex"
)

// elect has the fixture stand until the test ends, and returns once it has led for long enough to ask its driver.
func (f fixture) elect() {
	ctx, cancel := context.WithCancel(f.t.Context())
	var standing sync.WaitGroup
	standing.Go(func() { f.campaignWhileAvailable(ctx) })
	f.t.Cleanup(func() {
		cancel()
		standing.Wait()
	})
	require.Eventually(f.t, func() bool { return len(f.calls()) > 0 }, 30*time.Second, 10*time.Millisecond, "the leader never tried the storage")
}

func TestANodeThatCannotReachASharedPoolLeavesItToAnother(t *testing.T) {
	cutOff, sound := newFixture(t, backends.OneNode, failing(flex.Unavailable)), newFixture(t, backends.OneNode, failing(flex.NotFound))
	sound.Client = cutOff.Client
	cutOff.elect()
	sound.elect()
	require.True(t, sound.leading.Load())
	require.Contains(t, <-cutOff.events.Events, "leaves it to another node")
}

func TestALeaderResignsOnlyIfItsStorageFailsIt(t *testing.T) {
	for _, c := range []struct {
		code            flex.Code
		hasFailed, does bool
	}{
		{flex.Unavailable, false, true},
		{flex.Denied, true, true},
		{flex.Denied, false, false},  // its PVs may bring their own Secrets
		{flex.Invalid, true, false},  // it may serve only pre-provisioned volumes
		{flex.NotFound, true, false}, // the failure was the claim's
	} {
		f := newFixture(t, backends.OneNode, failing(c.code))
		require.Equal(t, c.does, f.checkReachable(t.Context(), c.hasFailed) != nil, c)
	}
}

func TestALeaderResignsWhenAClaimShowsThatItsServerHasGone(t *testing.T) {
	f := newFixture(t, backends.OneNode, `if [ -e "$0.gone" ]; then `+failing(flex.Unavailable)+"; fi; "+failing(flex.NotFound))
	f.elect()
	require.NoError(t, os.WriteFile(f.Executable+".gone", nil, 0o600))
	_, _, err := f.provisionClaim(newClaim("data", "8Mi"))
	require.Error(t, err)
	require.Eventually(t, func() bool { return !f.leading.Load() }, 30*time.Second, 10*time.Millisecond)
}
