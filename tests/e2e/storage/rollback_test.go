//go:build e2e && soak

package storage

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

func TestARollbackOnCephIsWholeForOtherNodesAfterAPowerLoss(t *testing.T) {
	t.Parallel()
	a := onNode(harness.NewNamedDriver(t, "rollback", cephPool(t)), "node-a")
	b := onNode(harness.NewNamedDriver(t, "rollback", cephPool(t)), "node-b")
	rollBack := []string{"snapshot", "rollback", "-o", "json", "monday"}
	a.Seed()
	a.Text("snapshot", "create", "data", "monday")

	// B comes and goes during A's copy.
	call, reply := a.WithFault("stop:rollback-drafted").Command(rollBack...), new(strings.Builder)
	call.Stdout = reply
	require.NoError(t, call.Start())
	harness.AwaitStopped(t, call.Process.Pid)
	b.Write(b.Mount("m", named("data")), "recent")
	b.Unmount(b.Path("m"))
	require.NoError(t, call.Process.Signal(unix.SIGCONT))
	require.Error(t, call.Wait())
	require.Contains(t, reply.String(), "nothing was rolled back")

	// A dies with the successor appointed, just before the commit.
	a.KillAt("volume-drafted", rollBack...)
	a.Text("gc")
	require.Equal(t, "recent", b.Read(b.Mount("m", named("data"))))
	require.Contains(t, a.Fails("InUse", rollBack...), "node-b")
	b.Unmount(b.Path("m"))
	require.NotContains(t, servers.GetCeph(t).Admin(t, "rbd ls"), "."+backends.Key("rollback", "data"))

	// A dies for good while no image has the volume's name.
	a.KillAt("volume-withdrawn", rollBack...)
	require.Equal(t, []string{"data"}, b.Names())
	b.Text("takeover", "data")
	b.RequireSeed()
	b.OK("provision", named("undone", "fromSnapshot", "monday.undo-1"))
	require.Equal(t, "recent", b.Read(b.Mount("m", named("undone"))))
	b.Unmount(b.Path("m"))
	a.Text("gc")
	a.RequireSeed()
}
