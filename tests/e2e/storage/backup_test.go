//go:build e2e && soak

package storage

import (
	"fmt"
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/internal/trees"
	"stowage/tests/sandbox"
)

func TestAnyTreeIsBackedUpFromEveryKindOfStorage(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, harness.Tool("backup/bin/restic"))
	dir := sandbox.Dir(t)
	require.NoError(t, os.WriteFile(dir+"/password", []byte("open sesame"), 0o600))
	newDriver := func(name, poolText string) harness.Driver {
		section := fmt.Sprintf("\nbackup: {repository: %[1]s/repository, passwordFile: %[1]s/password}\n", dir)
		return harness.NewNamedDriver(t, name, poolText+section).With("PATH=" + harness.Tool("backup/bin"))
	}
	ceph, gluster := newDriver("backed-up", cephPool(t)), newDriver("restored", servers.GetGluster(t).Pool("volume: gv0"))
	require.NoError(t, os.Mkdir(dir+"/tree", 0o755))
	trees.Grow(t, dir+"/tree", harness.RandomSeed(), 48)
	want := trees.Describe(t, dir+"/tree")
	ceph.Text("import", "first", dir+"/tree")
	require.Contains(t, ceph.Text("backup", "create", "first"), "a copy of one instant")

	require.Contains(t, gluster.Text("backup", "restore", "second", "--from", "first"), "left out here and on any other entry")
	require.Contains(t, gluster.Text("backup", "create", "second"), "the live volume")
	ceph.Text("backup", "restore", "third", "--from", "second")
	// GlusterFS's client, as Stowage mounts it, has no ACLs or capabilities.
	unsupported := regexp.MustCompile(`"(system.posix_acl_\w+|security.capability)"=\w* `)
	want.RequireSame(t, ceph.Mount("m", named("third")), func(e *trees.Entry) { e.Attributes = unsupported.ReplaceAllString(e.Attributes, "") })
	ceph.Unmount(ceph.Path("m"))
	ceph.Text("rm", "first")
	ceph.Text("rm", "third")
	gluster.Text("rm", "second")
}
