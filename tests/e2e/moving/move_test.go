//go:build e2e

package moving

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/trees"
)

func TestATreeIsTheSameAfterMovingInAndOn(t *testing.T) {
	t.Parallel()
	r := newRig(t, "blog")
	const dir = "/var/lib/local-path-provisioner/pvc-1_blog_uploads"
	require.NoError(t, os.MkdirAll(r.Nodes[0].Path(dir), 0o777))
	trees.Grow(t, r.Nodes[0].Path(dir), harness.RandomSeed(), 120)
	tree := trees.Describe(t, r.Nodes[0].Path(dir))
	// As local-path makes them.
	r.Apply(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: pvc-1, annotations: {pv.kubernetes.io/provisioned-by: rancher.io/local-path}},
  spec: {storageClassName: local-path, capacity: {storage: 128Mi}, accessModes: [ReadWriteOnce], persistentVolumeReclaimPolicy: Delete, hostPath: {path: `+dir+`, type: DirectoryOrCreate},
    nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node1]}]}]}}}}`,
		cluster.Claim("uploads", "local-path", "128Mi", "volumeName: pvc-1"))
	r.Bound("uploads")
	requireTree := func(node *cluster.Node, class string) {
		t.Helper()
		r.requireOnly("uploads", node)
		require.Equal(t, class, r.Get("pvc/uploads", "{.spec.storageClassName}"))
		pv := r.Bound("uploads")
		_, d := r.driverOf(pv)
		d.OK("mount", "/run/tree", harness.Options{"kubernetes.io/pvOrVolumeName": pv}.JSON())
		tree.RequireSame(t, node.Path("/run/tree"), nil)
		d.OK("unmount", "/run/tree")
	}

	output := r.example("kubectl stowage move uploads")
	require.Contains(t, output, "the source is retained: PV pvc-1")
	require.Contains(t, output, trees.Socket)
	requireTree(r.Nodes[0], "stowage-fast")
	r.Await("pv/pvc-1", "{.status.phase} {.spec.persistentVolumeReclaimPolicy}{.metadata.labels}", "Released Retain")
	tree.RequireSame(t, r.Nodes[0].Path(dir), nil)

	r.stowage("move", "uploads", "--to-node", "node2", "--to-class", "stowage-bulk", "--relay", "--size", "200Mi")
	requireTree(r.Nodes[1], "stowage-bulk")
	require.Equal(t, "200Mi", r.Get("pvc/uploads", "{.spec.resources.requests.storage}"))
}

func TestAMoveWaitsForPodsAndKeepsOthersFromStarting(t *testing.T) {
	t.Parallel()
	r := newRig(t, "waiting")
	from, to := r.startWriter("app")
	move := []string{"move", "app", "--to-node", to.Name}
	identity := func() string { return r.Get("pvc/app", "{.metadata.uid} {.spec.volumeName}") }
	before, pod := identity(), r.Kubectl("get", "pods", "-o=jsonpath={.items[0].metadata.name}")

	p := r.start("", move...)
	p.awaitSaying("waiting for pod " + pod)
	_, err := r.try(move...)
	require.ErrorContains(t, err, "another run is moving it")
	// This one never meets the scheduler.
	r.Apply(cluster.Pod{Name: "late", Volume: cluster.Claimed("app"), Spec: "nodeName: " + from.Name}.Manifest())
	r.AwaitEvent("late", "PVC is not bound|does not point to claim")
	r.Delete("pod/late")
	p.signal(unix.SIGINT)
	require.Error(t, p.Wait())
	require.Contains(t, p.said(), "interrupted; the move was rolled back")
	require.Equal(t, before, identity())
	r.requireOnly("app", from)

	p = r.start("", move...)
	p.awaitSaying("waiting for pod " + pod)
	r.Delete("pod/"+pod, "--force") // its last write comes after its object has gone
	require.NoError(t, p.Wait())
	r.awaitWrites("app", to)
	r.requireWhole("app", "app")
	r.requireOnly("app", to)
}

// startWriter returns the node that it got, and the other.
func (r rig) startWriter(name string) (its, other *cluster.Node) {
	r.Apply(cluster.Claim(name, "stowage-fast", "16Mi", ""), r.deployment(name))
	return r.awaitWriter(name, name)
}

func (r rig) awaitWriter(claim, key string) (its, other *cluster.Node) {
	its, _ = r.driverOf(r.Bound(claim))
	r.awaitWrites(key, its)
	return its, r.otherThan(its)
}

func TestAStatefulSetThatDeletesClaimsIsNotScaled(t *testing.T) {
	t.Parallel()
	r := newRig(t, "deleting")
	r.Apply(r.statefulSet("replicas: 2, podManagementPolicy: Parallel, persistentVolumeClaimRetentionPolicy: {whenScaled: Delete, whenDeleted: Delete}", "data"))
	_, to := r.awaitWriter("data-db-0", "db-0")
	r.awaitWriter("data-db-1", "db-1")
	r.Kubectl("label", "pvc", "data-db-0", "team=a")
	others := func() string {
		return r.Kubectl("get", "pod/db-1", "pvc/data-db-1", "-o=jsonpath={.items[*].metadata.uid}")
	}
	before := others()

	// The StatefulSet gets to make the claim again before the move does.
	p := r.start("stop:move-claim-deleted", "move", "data-db-0", "--to-node", to.Name, "--stop")
	harness.AwaitStopped(t, p.Process.Pid)
	r.Kubectl("annotate", "statefulset/db", "look=again")
	r.Bound("data-db-0")
	p.signal(unix.SIGCONT)
	require.NoError(t, p.Wait())

	r.awaitWrites("db-0", to)
	r.requireWhole("data-db-0", "db-0")
	r.requireOnly("data-db-0", to)
	require.Equal(t, "a db", r.Get("pvc/data-db-0", "{.metadata.labels.team} {.metadata.ownerReferences[*].name}"))
	require.Equal(t, before, others())
}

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
