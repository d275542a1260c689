//go:build e2e

package moving

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

func TestAStatefulSetIsEvacuatedWhileItWrites(t *testing.T) {
	r := newRig(t, "retiring")
	old, next := r.Nodes[0], r.Nodes[1]
	r.Kubectl("cordon", next.Name)
	t.Cleanup(func() { r.Kubectl("uncordon", old.Name, next.Name) })
	r.Apply(r.statefulSet("replicas: 2, podManagementPolicy: Parallel, persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}", "data", "wal"))
	r.awaitWrites("db-0", old)
	r.awaitWrites("db-1", old)
	r.Kubectl("label", "pvc", "--all", "team=a")
	r.Kubectl("annotate", "pvc", "--all", "note=kept")
	r.stowage("snapshot", "create", "data-db-0", "monday")
	inline := harness.FromPod(r.Name, "scratch", "size", "8Mi")
	old.Driver(t, "fast").OK("mount", "/run/scratch", inline)
	old.Driver(t, "fast").OK("unmount", "/run/scratch")
	metadata := func() string {
		return r.Kubectl("get", "pvc", "-o=jsonpath={range .items[*]}{.metadata.name} {.metadata.labels} {.metadata.annotations.note} {.metadata.ownerReferences}{end}")
	}
	before := metadata()
	require.Contains(t, before, "StatefulSet")

	_, err := r.try("evacuate", old.Name, "--stop")
	require.ErrorContains(t, err, "node node2 cannot take it: it is cordoned")
	r.Kubectl("uncordon", next.Name)
	versions := func() string {
		return r.Kubectl("get", "pv,pvc", "-o=jsonpath={.items[*].metadata.resourceVersion}") + r.Get("statefulset/db", "{.metadata.generation}")
	}
	unchanged := versions()
	require.Regexp(t, `(?s)would move claim retiring/data-db-0 \(16Mi\) from pool fast on node1 to pool fast on node2.*scales StatefulSet db from 2 to 0.*snapshot "monday" stays.*from 2 to 1`,
		r.stowage("evacuate", old.Name, "--stop", "--dry-run"))
	require.Equal(t, unchanged, versions())

	r.killAt("committed", "evacuate", old.Name, "--stop")
	diagnosis, _ := r.Stowage("doctor")
	require.Regexp(t, "(?s)moves: retiring/data-db-0: its move to pool fast on node2 .*unfinished.*kubectl stowage evacuate node1 --stop", diagnosis)

	output := r.example("kubectl cordon")
	require.Contains(t, output, "left on the node: inline volume retiring/scratch of pool fast")
	require.Contains(t, output, "left on the node: snapshot retiring.monday of pool fast")
	require.Equal(t, before, metadata())
	require.Equal(t, "2", r.Get("statefulset/db", "{.spec.replicas}{.metadata.labels}"))
	for _, pod := range []string{"db-0", "db-1"} {
		r.awaitWrites(pod, next)
		for _, claim := range []string{"data-" + pod, "wal-" + pod} {
			r.requireWhole(claim, pod)
			r.requireOnly(claim, next)
		}
		r.requireSettled("wal-"+pod, "csi")
	}
	require.Contains(t, r.stowage("evacuate", old.Name), "There is no claim to move")

	// The new PVs are deleted like any other.
	r.Delete("statefulset/db")
	r.AwaitOutput("^$", "get", "pv", "-o=name")
	require.Empty(t, next.Driver(t, "fast").Names())
}
