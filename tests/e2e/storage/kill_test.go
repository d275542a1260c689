//go:build e2e

package storage

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/kills"
	"stowage/tests/internal/servers"
)

func TestKillsAtEveryStepOnCeph(t *testing.T) {
	t.Parallel()
	kills.Run(t, cephSubject(t))
}

func cephSubject(t *testing.T) kills.Subject {
	ceph := servers.GetCeph(t)
	abilities, tools := []kills.Ability{kills.Devices, kills.Copies}, []string{"rbd", "rados", "losetup"}
	return kills.Subject{Pool: cephPool(t) + "inline: {}\n", Has: abilities, Tools: tools, Sample: 1, RequireTidy: func(d harness.Driver) {
		requireNoDaemon(d)
		data := backends.Key(d.Pool, "data")
		require.Empty(d.T, ceph.Admin(d.T, "rbd snap ls "+data+"; rados -p rbd lock info stowage_fence."+data+" stowage | grep cookie || true"))
		for _, name := range []string{"other", "snapshot:monday", kills.Ephemeral} {
			require.NotContains(d.T, ceph.Admin(d.T, "rados -p rbd ls"), backends.Key(d.Pool, name))
		}
	}}
}

func TestKillsAtEveryStepOnGluster(t *testing.T) {
	t.Parallel()
	gluster := servers.GetGluster(t)
	kills.Run(t, kills.Subject{Pool: gluster.Pool("volume: gv0") + "inline: {}\n", Sample: 4, RequireTidy: func(d harness.Driver) {
		requireNoDaemon(d)
		for _, dir := range []string{"volumes", "gids"} {
			require.Len(d.T, strings.Fields(harness.Run(d.T, "ls", "-A", filepath.Join(gluster.Brick("gv0"), d.Pool, dir))), 1, dir)
		}
	}})
}
