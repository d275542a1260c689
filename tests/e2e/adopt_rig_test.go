//go:build e2e

package e2e

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admission/v1"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// adoption is a namespace with the claims data-db-0 and data-db-1, on in-tree
// PVs that are named after it. No pod mounts them, so they need no storage.
type adoption struct {
	cluster.Namespace
	dir, kubeconfig string
}

func newAdoption(t *testing.T, name, class string) *adoption {
	c := cluster.Get(t)
	a := &adoption{Namespace: c.Namespace(t, "adopt-"+name), dir: filepath.Join(sandbox.Dir(t), "saved"), kubeconfig: c.Kubeconfig}
	var objects []string
	for n := range 2 {
		objects = append(objects, fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: %[1]s, labels: {test: %[2]s}},
  spec: {%[3]s capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], persistentVolumeReclaimPolicy: Delete, rbd: {monitors: [ceph.invalid], image: %[1]s}}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data-db-%[4]d, labels: {test: %[2]s}},
  spec: {%[3]s volumeName: %[1]s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}`, a.volume(n), a.Name, class, n))
	}
	a.Apply(objects...)
	t.Cleanup(func() {
		// Other tests adopt every in-tree PV.
		a.Kubectl("delete", "validatingadmissionpolicybindings,validatingadmissionpolicies,mutatingwebhookconfigurations,storageclasses", a.Name, "--ignore-not-found")
		harness.Await(t, func() error {
			_, err := harness.Try(a.Command("sh", "-ec", `kubectl -n $0 delete statefulsets,pods,pvc,pv -l test=$0 --wait=false
				for left in $(kubectl -n $0 get pvc,pv -l test=$0 -o name); do kubectl -n $0 patch $left -p '{"metadata": {"finalizers": null}}'; done`, a.Name))
			return err
		})
	})
	// A write makes the controller retry at once a binding that met a conflict.
	harness.Await(t, func() error {
		if phases := a.Kubectl("annotate", "pvc", "--all", "--overwrite", "retry="+rand.Text(), "-o=jsonpath={.status.phase}"); phases != "BoundBound" {
			return fmt.Errorf("the claims are %s", phases)
		}
		return nil
	})
	return a
}

func (a *adoption) volume(n int) string { return fmt.Sprint(a.Name, "-", n) }

func (a *adoption) try(args ...string) (string, error) {
	return harness.Try(a.Command(harness.Program("stowage-kube"), append([]string{"--kubeconfig", a.kubeconfig, "adopt", "--dir", a.dir}, args...)...))
}

func (a *adoption) adopt(args ...string) {
	a.T.Helper()
	_, err := a.try(args...)
	require.NoError(a.T, err)
}

func (a *adoption) killAt(step string, args ...string) {
	a.T.Helper()
	cmd := a.Command(harness.Program("stowage-kube-faults"), append([]string{"adopt", "--dir", a.dir}, args...)...)
	cmd.Env = append(cmd.Env, "STOWAGE_FAULT=kill:adopt-"+step)
	_, err := harness.Try(cmd)
	require.ErrorContains(a.T, err, "killed")
}

// awaitRefusal returns once the API server has noticed a new rule that forbids a command.
func (a *adoption) awaitRefusal(args ...string) {
	a.T.Helper()
	harness.Await(a.T, func() error {
		if _, err := a.Try("", append(args, "--dry-run=server")...); err == nil {
			return fmt.Errorf("%q is still allowed", args)
		}
		return nil
	})
}

// state changes with any write to the objects or to the saved files.
func (a *adoption) state() string {
	return a.Kubectl("get", "pv,pvc", "--selector=test="+a.Name, "-o=jsonpath={.items[*].metadata['name', 'resourceVersion']}") +
		harness.Run(a.T, "find", a.dir, "-printf", `%p %T@\n`)
}

func (a *adoption) patchClaims(metadata string) {
	a.Kubectl("patch", "pvc", "data-db-0", "data-db-1", "--type=merge", "--patch", `{"metadata": {`+metadata+`}}`)
}

// ownClaims gives the claims a ConfigMap as their owner.
func (a *adoption) ownClaims(controller bool) {
	a.Apply(`{apiVersion: v1, kind: ConfigMap, metadata: {name: owner, finalizers: [example.com/hold]}}`)
	a.patchClaims(fmt.Sprintf(`"ownerReferences": [{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": %q, "controller": %t}]`, a.Get("configmap/owner", "{.metadata.uid}"), controller))
}

func (a *adoption) quota(name, spec string) {
	a.Apply(`{apiVersion: v1, kind: ResourceQuota, metadata: {name: ` + name + `}, spec: {` + spec + `}}`)
	a.AwaitOutput(".", "get", "quota", name, "-o=jsonpath={.status.used}")
}

// statefulSet has pods that wait for ever.
func (a *adoption) statefulSet(size string) {
	a.Apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db, labels: {test: %s}}, spec: {replicas: 2, podManagementPolicy: Parallel, selector: {matchLabels: {app: db}},
  template: {metadata: {labels: {app: db}}, spec: {nodeSelector: {pool: none}, containers: [{name: main, image: none}]}},
  volumeClaimTemplates: [{metadata: {name: data, labels: {test: %[1]s}}, spec: {storageClassName: another, accessModes: [ReadWriteOnce], resources: {requests: {storage: %s}}}}]}}`, a.Name, size))
}

// deny has an admission policy refuse an operation on this test's objects, where the condition holds.
func (a *adoption) deny(operation, resource, condition string) {
	a.Apply(fmt.Sprintf(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: %[1]s},
  spec: {matchConstraints: {objectSelector: {matchLabels: {test: %[1]s}}, resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [%s], resources: [%s]}]},
    validations: [{expression: "!(%s)", message: house rule}]}}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: %[1]s}, spec: {policyName: %[1]s, validationActions: [Deny]}}`,
		a.Name, operation, resource, condition))
}

// mutate has a webhook set a field in the spec of this test's objects.
func (a *adoption) mutate(operation, resource, field, value string) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true, PatchType: new(admissionv1.PatchType),
			Patch: fmt.Appendf(nil, `[{"op": "add", "path": "/spec/%s", "value": %q}]`, field, value)}
		*review.Response.PatchType = admissionv1.PatchTypeJSONPatch
		_ = json.NewEncoder(w).Encode(review) // the API server reports a reply that is cut short
	}))
	a.T.Cleanup(server.Close)
	authority := base64.StdEncoding.EncodeToString(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	a.Apply(fmt.Sprintf(`{apiVersion: admissionregistration.k8s.io/v1, kind: MutatingWebhookConfiguration, metadata: {name: %[1]s},
  webhooks: [{name: test.example.com, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {url: %q, caBundle: %s},
    objectSelector: {matchLabels: {test: %[1]s}}, rules: [{apiGroups: [""], apiVersions: [v1], operations: [%[4]s], resources: [%s]}]}]}`,
		a.Name, server.URL, authority, operation, resource))
}

// actAs makes later runs those of an account with what the manual lists, and these verbs on claims.
func (a *adoption) actAs(claimVerbs string) {
	a.Apply(fmt.Sprintf(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: %[1]s}, rules: [
  {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, create, patch, update, delete]},
  {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [%s]},
  {apiGroups: [""], resources: [namespaces], verbs: [get]},
  {apiGroups: ["", apps], resources: [pods, resourcequotas, statefulsets], verbs: [list]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: %[1]s},
  roleRef: {kind: ClusterRole, name: %[1]s}, subjects: [{kind: ServiceAccount, namespace: %[1]s, name: default}]}`, a.Name, claimVerbs))
	a.kubeconfig = filepath.Join(filepath.Dir(a.dir), "account.conf")
	harness.Run(a.T, "cp", a.KubeconfigOf("default"), a.kubeconfig)
}
