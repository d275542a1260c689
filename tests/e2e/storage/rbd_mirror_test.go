//go:build e2e

package storage

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

func TestAMirroredImageMountsAndATakeoverSparesItsMirror(t *testing.T) {
	t.Parallel()
	ceph, backup := servers.GetSecondCeph(t), servers.GetCeph(t)
	pool, backupPool := ceph.NewPool(t, "mirrored", "mapper: fuse"), backup.NewPool(t, "mirrored", "mapper: fuse")
	ceph.MirrorTo(t, backup, "mirrored")
	ceph.Admin(t, `mkdir old; printf old >old/file; mkfs.ext4 -q -d old old.img 16M
		rbd import --no-progress --image-feature layering old.img mirrored/old; rbd mirror image enable mirrored/old snapshot`)
	watchers := func() string { return ceph.Admin(t, `rbd status mirrored/old | sed -n 's/.*watcher=\([^ ]*\).*/\1/p'`) }
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("test", backup.Admin(t, "rbd snap ls --all mirrored/old | grep -c ' copied' || true"), "=", "1"))
		return err
	})
	mirror := watchers()
	require.NotEmpty(t, mirror)

	a, b := onNode(harness.NewNamedDriver(t, "mirrored", pool), "node-a"), onNode(harness.NewNamedDriver(t, "mirrored", pool), "node-b")
	old := fromPod("shop", "static.pv", "existing", "old")
	onA := a.Mount("m", old)
	require.Equal(t, "old", a.Read(onA))
	// The read has changed the file's atime. If ext4 committed that after the takeover, it would abort its journal,
	// and the flush below would fail rather than hang.
	harness.Run(t, "sync", "--file-system", onA)

	// The first release registered every watcher as the node's own.
	ceph.Admin(t, `rados -p mirrored setxattr stowage_fence.old stowage.clients "$(rados -p mirrored getxattr stowage_fence.old stowage.clients) `+mirror+`"`)
	require.Contains(t, b.Text("takeover", "existing:old"), "node-a is cut off")
	blocklist := ceph.Admin(t, "ceph osd blocklist ls")
	require.NotEmpty(t, blocklist)
	require.NotContains(t, blocklist, mirror)

	// A client that is cut off may hang. A flush then holds the filesystem's lock, and even a thaw waits for that.
	stopDaemon(t, fuseDaemon(a, "rbd-fuse"))
	flush := exec.Command("sync", "--file-system", onA)
	require.NoError(t, flush.Start())
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("grep", "^State:.D", fmt.Sprintf("/proc/%d/status", flush.Process.Pid)))
		return err
	})
	require.NotEqual(t, "Unavailable", a.Call("unmount", onA).Code) // InUse, if the flush has yet to exit
	_ = flush.Wait()                                                // it has failed
	a.Unmount(onA)
	b.Unmount(b.Mount("m", old))
	require.Contains(t, watchers(), mirror)

	standby := harness.NewNamedDriver(t, "mirrored", backupPool)
	require.Contains(t, standby.Fails("Conflict", "mount", standby.Path("m"), old), "rbd mirror image promote")
}
