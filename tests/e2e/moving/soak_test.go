//go:build e2e && soak

package moving

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
)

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

func TestAMoveNeedsOnlyTheManualsRightsAndNoSpareQuota(t *testing.T) {
	t.Parallel()
	r := newRig(t, "tight")
	from, to := r.startWriter("app")
	r.Apply(`{apiVersion: v1, kind: ResourceQuota, metadata: {name: all},
  spec: {hard: {persistentvolumeclaims: 1, requests.storage: 16Mi, stowage-bulk.storageclass.storage.k8s.io/requests.storage: 1Mi}}}`,
		`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: tight}, rules: [
  {apiGroups: [""], resources: [pods/exec], verbs: [create]},
  {apiGroups: ["", apps, storage.k8s.io, rbac.authorization.k8s.io], resources: [configmaps, daemonsets, storageclasses, clusterrolebindings], verbs: [get]},
  {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, create, patch, update, delete]},
  {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create, patch, update, delete]},
  {apiGroups: [""], resources: [nodes], verbs: [get, list]},
  {apiGroups: [""], resources: [pods], verbs: [list, watch]},
  {apiGroups: ["", apps], resources: [resourcequotas, statefulsets, replicasets], verbs: [list]},
  {apiGroups: [apps], resources: [deployments], verbs: [list, patch]}]}`,
		`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: tight},
  roleRef: {kind: ClusterRole, name: tight}, subjects: [{kind: ServiceAccount, namespace: tight, name: default}]}`)
	r.Await("quota/all", "{.status.used.persistentvolumeclaims}", "1")
	move := []string{"move", "app", "--to-node", to.Name, "--stop", "--kubeconfig", r.KubeconfigOf("default")}
	_, err := r.try(append(move, "--to-class", "stowage-bulk")...)
	require.ErrorContains(t, err, "ResourceQuota all limits stowage-bulk")

	p := r.start("stop:move-scaled", move...)
	harness.AwaitStopped(t, p.Process.Pid)
	require.Equal(t, "0", r.Get("deployment/app", "{.spec.replicas}"))
	p.signal(unix.SIGINT)
	p.signal(unix.SIGCONT)
	require.Error(t, p.Wait())
	r.awaitWrites("app", from)
	r.requireOnly("app", from)

	r.stowage(move...)
	r.awaitWrites("app", to)
	r.requireWhole("app", "app")
	r.requireOnly("app", to)
}
