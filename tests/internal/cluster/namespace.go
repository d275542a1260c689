package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

// Namespace is one test's part of the cluster.
type Namespace struct {
	*Cluster
	T    testing.TB
	Name string
}

// Namespace creates a namespace. If the test fails, its objects and events are logged.
func (c *Cluster) Namespace(t testing.TB, name string) Namespace {
	t.Helper()
	ns := Namespace{Cluster: c, T: t, Name: name}
	ns.Kubectl("create", "namespace", name)
	ns.Await("serviceaccount/default", "{.metadata.name}", "default")
	t.Cleanup(func() {
		if t.Failed() {
			state, _ := ns.Try("", "get", "pods,pvc,events", "-o=wide")
			t.Log(state)
		}
	})
	return ns
}

// Try runs kubectl in the namespace.
func (ns Namespace) Try(stdin string, args ...string) (string, error) {
	return ns.Cluster.Try(stdin, append([]string{"--namespace=" + ns.Name}, args...)...)
}

// Kubectl requires kubectl to succeed, and returns its output.
func (ns Namespace) Kubectl(args ...string) string {
	ns.T.Helper()
	output, err := ns.Try("", args...)
	require.NoError(ns.T, err)
	return output
}

// Apply creates or updates objects.
func (ns Namespace) Apply(manifests ...string) {
	ns.T.Helper()
	_, err := ns.Try(strings.Join(manifests, "\n---\n"), "apply", "--filename=-")
	require.NoError(ns.T, err)
}

// Get returns a JSONPath of an object.
func (ns Namespace) Get(object, path string) string {
	ns.T.Helper()
	return ns.Kubectl("get", object, "-o=jsonpath="+path)
}

// Await returns once a JSONPath of an object has the value.
func (ns Namespace) Await(object, path, want string) {
	ns.T.Helper()
	ns.AwaitOutput("^"+regexp.QuoteMeta(want)+"$", "get", object, "-o=jsonpath="+path)
}

// AwaitOutput repeats kubectl until its output matches.
func (ns Namespace) AwaitOutput(pattern string, args ...string) {
	ns.T.Helper()
	wanted := regexp.MustCompile(pattern)
	harness.Await(ns.T, func() error {
		output, err := ns.Try("", args...)
		if err != nil || !wanted.MatchString(output) {
			return errors.Join(fmt.Errorf("%q gives %.2000q, not %s", args, output, pattern), err)
		}
		return nil
	})
}

// AwaitEvent returns once the named object has an event whose message matches.
func (ns Namespace) AwaitEvent(name, pattern string) {
	ns.T.Helper()
	ns.AwaitOutput(pattern, "get", "events", "--all-namespaces", "--field-selector=involvedObject.name="+name, `-o=jsonpath={range .items[*]}{.message}{"\n"}{end}`)
}

// AwaitGone returns once an object does not exist.
func (ns Namespace) AwaitGone(object string) {
	ns.T.Helper()
	ns.AwaitOutput("^$", "get", object, "--ignore-not-found")
}

// Delete returns once the objects are gone, even if others have taken their names. It does not let kubectl
// wait: that watches a name, and so can wait for ever on the pod with which a StatefulSet replaced the deleted one.
func (ns Namespace) Delete(objects ...string) {
	ns.T.Helper()
	if names := ns.StartDeleting(objects...); len(names) > 0 {
		ns.AwaitOutput("^$", append([]string{"get", "--ignore-not-found", "-o=jsonpath={..metadata.deletionTimestamp}"}, names...)...)
	}
}

// StartDeleting asks for objects to be deleted, and returns their kinds and names at once.
func (ns Namespace) StartDeleting(objects ...string) []string {
	ns.T.Helper()
	output := ns.Kubectl(append([]string{"delete", "--wait=false", "-o=name"}, objects...)...)
	return strings.Fields(strings.TrimPrefix(output, "No resources found"))
}

// Pod has one container, with one volume at /data.
type Pod struct {
	Name string

	// Node is left to the scheduler if it is empty.
	Node string

	// Volume is the YAML of its source, and VolumeName defaults to "data".
	Volume, VolumeName string

	// Spec, Container and Mount are further YAML fields, in flow style.
	Spec, Container, Mount string
}

// Manifest returns the pod's YAML.
func (p Pod) Manifest() string {
	selector := "{}"
	if p.Node != "" {
		selector = "{kubernetes.io/hostname: " + p.Node + "}"
	}
	return fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata: {name: %s}
spec: {nodeSelector: %s, automountServiceAccountToken: false, terminationGracePeriodSeconds: 1, volumes: [{name: %[3]s, %[4]s}],
  containers: [{name: main, image: %[5]s, volumeMounts: [{name: %[3]s, mountPath: /data, %[6]s}], %[7]s}], %[8]s}`,
		p.Name, selector, cmp.Or(p.VolumeName, "data"), p.Volume, Image, p.Mount, p.Container, p.Spec)
}

// Claimed is the source of a volume that comes from a claim.
func Claimed(claim string) string { return "persistentVolumeClaim: {claimName: " + claim + "}" }

// Claim returns the YAML of a claim for ReadWriteOnce. spec has further fields.
func Claim(name, class, size, spec string) string {
	if !strings.Contains(spec, "accessModes") {
		spec = "accessModes: [ReadWriteOnce], " + spec
	}
	return fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s},
  spec: {storageClassName: %q, resources: {requests: {storage: %s}}, %s}}`, name, class, size, spec)
}

// Run creates the pods, and returns once they are running.
func (ns Namespace) Run(pods ...Pod) {
	ns.T.Helper()
	for _, p := range pods {
		ns.Apply(p.Manifest())
	}
	for _, p := range pods {
		ns.AwaitRunning(p.Name)
	}
}

// AwaitRunning returns once a pod is ready.
func (ns Namespace) AwaitRunning(pod string) {
	ns.T.Helper()
	ns.Await("pod/"+pod, "{.status.containerStatuses[0].ready}{.metadata.deletionTimestamp}", "true")
}

// Exec requires a shell script to succeed in a pod, and returns its output.
func (ns Namespace) Exec(pod, script string) string {
	ns.T.Helper()
	return ns.Kubectl("exec", pod, "--", "sh", "-ec", script)
}

// Resize asks for a claim to grow.
func (ns Namespace) Resize(claim, size string) {
	ns.T.Helper()
	ns.Kubectl("patch", "pvc", claim, "--patch", `{"spec": {"resources": {"requests": {"storage": "`+size+`"}}}}`)
}
