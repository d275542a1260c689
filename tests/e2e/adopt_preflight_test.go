//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

const oldClass = "storageClassName: legacy,"

// In each case one volume is adopted before the obstacle is there, so that it meets an undo too.
func TestAdoptRefusesWhatItCannotFinish(t *testing.T) {
	for name, c := range map[string]struct {
		obstruct func(*adoption)
		cause    string
	}{
		"rbac": {func(a *adoption) { a.actAs("get, delete") }, `you lack permission to create persistentvolumeclaims, update persistentvolumeclaims/data-db-\d\n`},
		"quota": {func(a *adoption) {
			a.quota("a-full", "hard: {persistentvolumeclaims: 2}")
			a.quota("lowered", "hard: {legacy.storageclass.storage.k8s.io/requests.storage: 1Gi}")
		}, "ResourceQuota lowered limits legacy.* to 1Gi; raise that to 2Gi"},
		"limit": {func(a *adoption) {
			a.Apply(`{apiVersion: v1, kind: LimitRange, metadata: {name: least}, spec: {limits: [{type: PersistentVolumeClaim, min: {storage: 2Gi}}]}}`)
		}, "re-creating claim .* minimum storage usage"},
		"create-claim": {func(a *adoption) {
			a.quota("full", "hard: {persistentvolumeclaims: 2}")
			a.deny("CREATE", "persistentvolumeclaims", "true")
		}, "re-creating claim .* house rule"},
		"delete-claim":  {func(a *adoption) { a.deny("DELETE", "persistentvolumeclaims", "true") }, "deleting claim .* house rule"},
		"update-claim":  {func(a *adoption) { a.deny("UPDATE", "persistentvolumeclaims", "!has(object.metadata.finalizers)") }, "finalizer of claim .* house rule"},
		"create-volume": {func(a *adoption) { a.deny("CREATE", "persistentvolumes", "true") }, "creating volume .* house rule"},
		"delete-volume": {func(a *adoption) { a.deny("DELETE", "persistentvolumes", "true") }, "deleting volume .* house rule"},
		"never-retained": {func(a *adoption) { a.mutate("CREATE", "persistentvolumes", "persistentVolumeReclaimPolicy", "Delete") },
			"changes its reclaim policy from Retain to Delete"},
		"reclassed": {func(a *adoption) {
			a.quota("none", "hard: {gold.storageclass.storage.k8s.io/persistentvolumeclaims: 0}")
			a.mutate("CREATE", "persistentvolumeclaims", "storageClassName", "gold")
		}, "ResourceQuota none limits gold"},
		"finalizer":  {func(a *adoption) { a.patchClaims(`"finalizers": ["example.com/backup"]`) }, "the finalizer example.com/backup"},
		"controller": {func(a *adoption) { a.ownClaims(true) }, "controlled by ConfigMap owner"},
		"owner-going": {func(a *adoption) {
			a.ownClaims(false)
			a.StartDeleting("configmap/owner")
		}, "ConfigMap owner, which is gone or going"},
		"template": {func(a *adoption) { a.statefulSet("2Gi") }, "StatefulSet db could make its claim again .* 2Gi"},
		"ephemeral": {func(a *adoption) {
			const source = "ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}}}"
			a.Apply(`{apiVersion: v1, kind: Pod, metadata: {name: data-db, labels: {test: ` + a.Name + `}},
  spec: {nodeSelector: {pool: none}, containers: [{name: main, image: none}], volumes: [{name: "0", ` + source + `}, {name: "1", ` + source + `}]}}`)
			a.patchClaims(`"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "data-db", "controller": true, "uid": "` + a.Get("pod/data-db", "{.metadata.uid}") + `"}]`)
		}, "pod data-db could make its claim again .* ReadWriteMany"},
		"mounted": {func(a *adoption) {
			// As a kubelet reports a pod whose image it cannot pull.
			a.statefulSet("1Gi")
			a.AwaitOutput("db-1", "get", "pods")
			a.AwaitOutput("db-0", "get", "pods")
			a.Kubectl("patch", "pods", "db-0", "db-1", "--subresource=status", `--patch={"status": {"conditions": [{"type": "PodReadyToStartContainers", "status": "True"}]}}`)
		}, `db-\d has it mounted`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := newAdoption(t, name, oldClass)
			a.adopt("--apply", a.volume(1))
			c.obstruct(a)
			// The API server takes a moment to notice a new rule.
			harness.Await(t, func() error {
				if plan, err := a.try(a.volume(0)); err == nil || !regexp.MustCompile(c.cause).MatchString(plan+"\n") {
					return fmt.Errorf("the plan does not say %s: %s", c.cause, plan)
				}
				return nil
			})
			before := a.state()
			for _, args := range [][]string{{"--apply", a.volume(0)}, {"--undo"}} {
				output, err := a.try(args...)
				require.Error(t, err)
				require.Regexp(t, c.cause, output+"\n")
			}
			require.Equal(t, before, a.state())
		})
	}
}

// It is not parallel, since a default class is the whole cluster's.
func TestAdoptFinishesWhereItCan(t *testing.T) {
	const claims = "-o=jsonpath={range .items[*]}{.status.phase} {.spec.volumeName} {.spec.storageClassName};{end}"
	t.Run("full quota, default class and least privilege", func(t *testing.T) {
		a := newAdoption(t, "full", "")
		a.Apply(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: example.com/none,
  metadata: {name: adopt-full, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}}`)
		a.quota("full", "hard: {persistentvolumeclaims: 2, requests.storage: 2Gi, adopt-full.storageclass.storage.k8s.io/persistentvolumeclaims: 0}")
		a.quota("others", "hard: {persistentvolumeclaims: 0}, scopeSelector: {matchExpressions: [{scopeName: VolumeAttributesClass, operator: In, values: [fast]}]}")
		a.actAs("get, create, update, delete")
		harness.Await(t, func() error { _, err := a.try(a.volume(0), a.volume(1)); return err })
		a.adopt("--apply", a.volume(0), a.volume(1))
		require.Equal(t, "Bound adopt-full-0.stowage ;Bound adopt-full-1.stowage ;", a.Kubectl("get", "pvc", claims))
		a.adopt("--undo")
		require.Equal(t, "Bound adopt-full-0 ;Bound adopt-full-1 ;", a.Kubectl("get", "pvc", claims))
	})

	t.Run("owners and dependents", func(t *testing.T) {
		a := newAdoption(t, "owned", oldClass)
		a.ownClaims(false)
		for name, owner := range map[string][2]string{"of-claim": {"PersistentVolumeClaim", "data-db-0"}, "of-volume": {"PersistentVolume", a.volume(0)}} {
			a.Apply(fmt.Sprintf(`{apiVersion: v1, kind: ConfigMap, metadata: {name: %s, ownerReferences: [{apiVersion: v1, kind: %s, name: %s, uid: %s}]}}`,
				name, owner[0], owner[1], a.Get(owner[0]+"/"+owner[1], "{.metadata.uid}")))
		}
		a.adopt("--apply", a.volume(0))
		require.Equal(t, "owner", a.Get("pvc/data-db-0", "{.metadata.ownerReferences[*].name}"))
		require.Equal(t, "of-claim of-volume", a.Kubectl("get", "configmaps", "of-claim", "of-volume", "-o=jsonpath={.items[*].metadata.name}{.items[*].metadata.ownerReferences}"))

		// The saved claim still names the owner. Restored with that, it would be collected, and its volume deleted.
		a.patchClaims(`"ownerReferences": null, "labels": {"added": "since"}`)
		a.StartDeleting("configmap/owner")
		a.adopt("--undo")
		require.Equal(t, "adopt-owned-0 since", a.Get("pvc/data-db-0", "{.spec.volumeName} {.metadata.labels.added}{.metadata.ownerReferences}"))
	})

	t.Run("a StatefulSet makes the claim first", func(t *testing.T) {
		a := newAdoption(t, "raced", oldClass)
		a.killAt("claim-deleted", "--apply", a.volume(0))
		a.statefulSet("1Gi")
		a.Await("pvc/data-db-0", "{.status.phase} {.spec.volumeName}", "Bound adopt-raced-0.stowage")
		a.adopt("--apply", a.volume(0))
		a.AwaitGone("pv/" + a.volume(0))
	})
}

func TestAdoptRefusesAnUndoOrAResumedRun(t *testing.T) {
	t.Run("the old policy is no longer allowed", func(t *testing.T) {
		a := newAdoption(t, "policy", oldClass)
		a.deny("UPDATE", "persistentvolumes", "object.spec.persistentVolumeReclaimPolicy == 'Delete'")
		a.adopt("--apply", a.volume(0))
		a.awaitRefusal("label", "pv", a.volume(1), "probe=1")
		before := a.state()
		_, err := a.try("--undo")
		require.ErrorContains(t, err, "restoring the reclaim policy")
		require.Equal(t, before, a.state())
	})

	t.Run("the name is taken, or the namespace is going", func(t *testing.T) {
		a := newAdoption(t, "going", oldClass)
		a.Apply(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: adopt-going-1.stowage, labels: {test: adopt-going}},
  spec: {storageClassName: taken, capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], flexVolume: {driver: example.com/other}}}`)
		_, err := a.try("--apply", a.volume(1))
		require.ErrorContains(t, err, "another volume is already named")
		require.Equal(t, "Delete", a.Get("pv/"+a.volume(1), "{.spec.persistentVolumeReclaimPolicy}"))

		// A run that is under way accepts a claim that is being deleted, so only the namespace can stop it.
		a.killAt("retained", "--apply", a.volume(0))
		a.Apply(cluster.Claim("held", "none", "1Gi", ""))
		a.Kubectl("patch", "pvc/held", `--patch={"metadata": {"labels": {"test": "adopt-going"}, "finalizers": ["example.com/hold"]}}`)
		a.StartDeleting("namespace", a.Name)
		a.awaitRefusal("create", "configmap", "probe")
		_, err = a.try("--apply", a.volume(0))
		require.ErrorContains(t, err, "because it is being terminated")
		require.Empty(t, a.Kubectl("get", "pv/"+a.volume(0)+".stowage", "--ignore-not-found"))
	})
}
