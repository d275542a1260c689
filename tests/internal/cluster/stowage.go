package cluster

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/stretchr/testify/require"

	"stowage/install/manifests"
)

// PrefersFirst is the part of a pod's spec that makes it prefer the first node.
const PrefersFirst = "affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 100, preference: {matchFields: [{key: metadata.name, operator: In, values: [node1]}]}}]}}"

// System returns the agents' namespace.
func (ns Namespace) System() Namespace {
	return Namespace{Cluster: ns.Cluster, T: ns.T, Name: manifests.DefaultNamespace}
}

// AwaitAgents returns once both nodes run the DaemonSet's current version.
func (ns Namespace) AwaitAgents() {
	ns.T.Helper()
	ns.System().Kubectl("rollout", "status", "daemonset/stowage", "--timeout=2m")
	ns.System().AwaitOutput("^True True$", "get", "pods", `-o=jsonpath={.items[*].metadata.deletionTimestamp}{.items[*].status.conditions[?(@.type=="Ready")].status}`)
}

// AgentOn returns the name of a node's agent's pod.
func (ns Namespace) AgentOn(node *Node) string {
	ns.T.Helper()
	return ns.System().Kubectl("get", "pods", "--field-selector=spec.nodeName="+node.Name, "-o=jsonpath={.items[0].metadata.name}")
}

// MetricsOf returns the arguments with which kubectl prints the metrics of a node's agent.
func (ns Namespace) MetricsOf(node *Node) []string {
	return []string{"get", fmt.Sprintf("--raw=/api/v1/namespaces/stowage/pods/%s:%d/proxy/metrics", ns.AgentOn(node), manifests.DefaultPort)}
}

// LogAgents copies the end of each agent's log to the test's log.
func (ns Namespace) LogAgents() {
	log, _ := ns.System().Try("", "logs", "--selector=app.kubernetes.io/name=stowage", "--prefix", "--tail=30")
	ns.T.Log(log)
}

// Stowage runs `kubectl stowage`, and returns its output even if it fails.
func (c *Cluster) Stowage(args ...string) (string, error) {
	if slices.Contains([]string{"df", "ls", "doctor", "uninstall"}, args[0]) {
		args = append(args, "--timeout=3m") // the nodes share a busy machine
	}
	return c.Try("", append([]string{"stowage"}, args...)...)
}

// Class makes a StorageClass, with further fields, and returns its name.
func (ns Namespace) Class(name, provisioner, fields string) string {
	ns.T.Helper()
	ns.Apply(fmt.Sprintf("{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s}, provisioner: %s, %s}", name, provisioner, fields))
	return name
}

// OnlyOn returns the field that restricts a StorageClass to one node.
func OnlyOn(hostname string) string {
	return "allowedTopologies: [{matchLabelExpressions: [{key: kubernetes.io/hostname, values: [" + hostname + "]}]}]"
}

// Bound returns the name of a claim's PV, once it has one.
func (ns Namespace) Bound(claim string) string {
	ns.T.Helper()
	ns.Await("pvc/"+claim, "{.status.phase}", "Bound")
	return ns.Get("pvc/"+claim, "{.spec.volumeName}")
}

// MebibytesIn returns the size, in MiB, of the filesystem that a pod sees.
func (ns Namespace) MebibytesIn(pod string) int {
	ns.T.Helper()
	size, err := strconv.Atoi(ns.Exec(pod, "echo $(($(stat -fc '%b * %S' /data) >> 20))"))
	require.NoError(ns.T, err)
	return size
}
