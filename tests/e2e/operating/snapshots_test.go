//go:build e2e

package operating

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

func TestClaimsAreRolledBackAndRestoredFromSnapshots(t *testing.T) {
	o := newOperator(t, "shop")
	bank := operator{o.Cluster.Namespace(t, "bank")}
	o.apply([]string{pool("snaps", "snaps", image)})
	by := func(o operator, args ...string) []string { return append(args, "-n", o.Name, "--timeout=3m") }
	requireRefusal := func(cause string, args []string) {
		t.Helper()
		_, err := o.Stowage(args...)
		require.ErrorContains(t, err, cause)
	}
	node := o.Nodes[1]
	bank.Apply(cluster.Claim("db", o.Class("snaps-at-once", "stowage-snaps", cluster.OnlyOn(node.Name)), "8Mi", ""))
	pv := o.start("db", "stowage-snaps", "8Mi", pod{Node: node.Name})
	o.Exec("db", "echo precious >/data/file")
	o.stowage(by(o, "snapshot", "create", "db", "monday")...)
	o.Exec("db", "echo recent >/data/file")
	requireRefusal("exists", by(o, "snapshot", "create", "db", "monday"))
	requireRefusal("mounted", by(o, "snapshot", "rollback", "monday"))

	requireExports(o, node, by)

	// Another namespace reaches it only by naming this one, and has the name for itself.
	for _, args := range [][]string{{"snapshot", "rm", "monday"}, {"snapshot", "rollback", "shop.monday"}, {"restore", "copy", "--snapshot=monday"}} {
		requireRefusal("namespace bank has no snapshot", by(bank, args...))
	}
	bank.stowage(by(bank, "restore", "copy", "--snapshot=shop/monday")...)
	bank.Bound("db")
	bank.stowage(by(bank, "snapshot", "create", "db", "monday")...)
	bank.stowage(by(bank, "snapshot", "rm", "monday")...)
	bank.Delete("pvc", "--all")

	o.Delete("pod/db")
	node.AwaitReleased(t, "snaps")
	rolledBack, err := decode[struct{ Claim, Kept string }](o, by(o, "snapshot", "rollback", "monday")...)
	require.NoError(t, err)
	require.Equal(t, "db monday.undo-1", rolledBack.Claim+" "+rolledBack.Kept)
	o.Run(pod{Name: "db", Volume: cluster.Claimed("db")})
	require.Equal(t, "precious", o.Exec("db", "cat /data/file"))
	requireRefusal("claim shop/db exists", by(o, "restore", "db", "--snapshot=monday"))

	const likeness = "{.metadata.labels} {.metadata.finalizers} {.metadata.annotations.stowage/node} {.spec.nodeAffinity} {.spec.flexVolume} {.spec.capacity} {.spec.storageClassName}"
	provisioned := o.Get("pv/"+pv, likeness)
	o.Delete("pod/db", "pvc/db")
	o.AwaitGone("pv/" + pv)
	rows, err := o.ls("-n", o.Name)
	require.NoError(t, err)
	require.Equal(t, []string{"node2 snaps shop.monday snapshot shop/db", "node2 snaps shop.monday.undo-1 snapshot shop/db"}, rows)
	requireRefusal("kubectl stowage restore", by(o, "snapshot", "rollback", "monday"))

	restore := by(o, "restore", "db", "--snapshot=monday.undo-1")
	for _, step := range []string{"claim-created", "volume-made"} {
		killed := o.Command(harness.Program("stowage-kube-faults"), restore...)
		killed.Env = append(killed.Env, "STOWAGE_FAULT=kill:"+step)
		_, err := harness.Try(killed)
		require.ErrorContains(t, err, "killed")
	}
	require.Contains(t, o.stowage(restore...), "restored snapshot shop/monday.undo-1")
	require.Equal(t, "Bound", o.Get("pvc/db", "{.status.phase}"))
	require.Contains(t, o.stowage(restore...), "restored earlier")
	pv = o.Bound("db")
	require.Equal(t, provisioned, o.Get("pv/"+pv, likeness))
	o.Resize("db", "32Mi")
	o.Await("pv/"+pv, "{.spec.capacity.storage}", "32Mi")
	o.Run(pod{Name: "db", Volume: cluster.Claimed("db")})
	require.Equal(t, "recent", o.Exec("db", "cat /data/file"))
	require.EqualValues(t, 32*mebibyte, node.Driver(t, "snaps").Describe(pv).Size)

	o.Delete("pod/db", "pvc/db")
	o.AwaitGone("pv/" + pv)
	require.Empty(t, node.Driver(t, "snaps").Names())
	o.stowage(by(o, "snapshot", "rm", "monday")...)
	require.Regexp(t, `^NAMESPACE.*\nshop +monday.undo-1 +db +node2 +snaps +8Mi +\S+$`, o.stowage(by(o, "snapshot", "ls")...))
	o.leave()
}
