// Package shares has the scenario that every backend on a shared filesystem
// passes. It runs where the backend's client works, which may be a guest.
package shares

import (
	"cmp"
	"crypto/rand"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/kills"
)

// Server is the storage's. No test uses it from two goroutines.
type Server interface {
	// Stop ends it, so that connections are refused. Start returns once it accepts them again.
	Stop(testing.TB)
	Start(testing.TB)

	// Pause has it answer nothing, though connections stay open, until Resume.
	Pause(testing.TB)
	Resume(testing.TB)
}

// Subject is a backend to test, with a server that is running.
type Subject struct {
	// Pool is a pool.yaml without its name, timeout or inline block.
	Pool string

	// Server may be nil, which leaves out the cases of outages.
	Server Server

	// The second node must have a client of its own, with its own caches. It has its own hostname
	// and root, and also SecondPool in the place of Pool, and SecondWrapper before each command, if those are set.
	SecondPool    string
	SecondWrapper []string

	// EnforcesSize is set if writes stop at a volume's size.
	EnforcesSize bool

	// KeepsWrites is set for a kernel client that caches writes, and holds on to them until its server is back.
	KeepsWrites bool

	// Kills is for the tests of kills and faults, which fill in its Pool. Its Sample must be set.
	Kills kills.Subject
}

// Run runs the cases that are quick enough for every change, one at a time.
func Run(t *testing.T, s Subject) {
	t.Run("flex", s.flexLifecycle)
	t.Run("csi", s.csiLifecycle)
	t.Run("two-nodes", s.twoNodes)
	if s.Server != nil {
		t.Run("restart", s.serverRestart)
		t.Run("hang", s.serverHang)
	}
}

// RunThorough runs the conformance suite, and the tests of kills and faults.
func RunThorough(t *testing.T, s Subject) {
	t.Run("conformance", func(t *testing.T) {
		backendtest.Run(t, backendtest.Subject{Pool: "name: test\n" + s.Pool, Size: 16 * backends.MiB})
	})
	s.Kills.Pool = s.Pool + "inline: {}\n"
	t.Run("kills", func(t *testing.T) { kills.Run(t, s.Kills) })
	t.Run("faults", func(t *testing.T) { kills.Inject(t, s.Kills) })
}

// NewDriver returns the lite build, with a pool that the server has not seen.
func NewDriver(t testing.TB, poolText string) harness.Driver {
	return newDriver(t, "p"+strings.ToLower(rand.Text()[:8]), poolText)
}

func newDriver(t testing.TB, pool, poolText string) harness.Driver {
	d := harness.NewNamedDriver(t, pool, poolText)
	d.Argv = []string{harness.Program("stowage-lite")}
	return d
}

// second returns the same pool on another node.
func (s Subject) second(first harness.Driver) harness.Driver {
	d := newDriver(first.T, first.Pool, cmp.Or(s.SecondPool, s.Pool))
	return d.Under("/usr/bin/unshare", "--uts", "/bin/sh", "-c", `/bin/hostname second && exec "$@"`, "sh").Under(s.SecondWrapper...)
}

// withTimeout returns the driver with another deadline.
func withTimeout(d harness.Driver, timeout string) harness.Driver {
	text, err := os.ReadFile(d.Path("pool.yaml"))
	require.NoError(d.T, err)
	return d.With("STOWAGE_POOL=" + d.WriteFile(timeout+".yaml", string(text)+"timeout: "+timeout+"\n"))
}

// Settle runs gc until it succeeds. An unmount leaves work to that if the server is slow, as on a busy machine.
func Settle(d harness.Driver) {
	d.T.Helper()
	harness.Await(d.T, func() error {
		if notes, _ := os.ReadDir(d.PoolPath("leaving")); len(notes) == 0 {
			return nil
		}
		_, err := harness.Try(d.Command("gc"))
		return err
	})
}

// Remove unmounts the directories, and deletes the volume.
func Remove(d harness.Driver, name string, dirs ...string) {
	d.T.Helper()
	d.Unmount(dirs...)
	Settle(d)
	d.OK("delete", harness.Named(name))
}
