//go:build e2e

package operating

import (
	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

func aPodThatNamesItsNodeGetsItsClaim(o operator) {
	pv := o.start("pinned", "stowage-local", "8Mi", pod{Spec: "nodeName: node2"})
	require.Equal(o.T, "node2", o.Get("pv/"+pv, "{.metadata.annotations.stowage/node}"))

	o.Apply(cluster.Claim("misplaced", "stowage-broken", "8Mi", ""), pod{Name: "misplaced", Volume: cluster.Claimed("misplaced"), Spec: "nodeName: node1"}.Manifest())
	o.AwaitEvent("misplaced", `its pod names node node1: pool "broken" is unavailable`)
}

func readWriteOncePodIsEnforcedOnTheNode(o operator) {
	o.Apply(cluster.Claim("db", "stowage-local", "8Mi", "accessModes: [ReadWriteOncePod]"))
	o.Run(pod{Name: "owner", Node: "node1", Volume: cluster.Claimed("db")})
	o.Apply(pod{Name: "intruder", Volume: cluster.Claimed("db"), Spec: "nodeName: node1"}.Manifest())
	o.AwaitEvent("intruder", "claim single/db is ReadWriteOncePod, and another pod has it mounted")
	require.Equal(o.T, "Pending", o.Get("pod/intruder", "{.status.phase}"))
	o.Delete("pod/owner")
	o.AwaitRunning("intruder")
}

func whatPeopleBringFromOtherClassesWorks(o operator) {
	o.Apply(o.stowage("class", "storage-class=from-csi", "csi.storage.k8s.io/fstype=xfs", "mode=", "reclaim-policy=Delete"))
	o.Apply(cluster.Claim("xfs", "from-csi", "100Mi", `selector: {}, volumeAttributesClassName: ""`))
	o.Run(pod{Name: "xfs", Volume: cluster.Claimed("xfs")})
	require.Equal(o.T, "xfs 300Mi", o.Get("pv/"+o.Bound("xfs"), "{.spec.flexVolume.fsType} {.spec.capacity.storage}"))

	o.start("files", o.Class("small-files", "stowage-local", "parameters: {bytesPerInode: 2Ki}"), "64Mi", pod{})
	require.Equal(o.T, "32768", o.Exec("files", "stat -fc %c /data"))
}

func aClaimThatWaitsSaysWhy(o operator) {
	o.Apply(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: no-pv}, spec: {
  matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [persistentvolumes]}]},
  validations: [{expression: "object.spec.storageClassName != 'vetoed'", message: not in this cluster}]}}`,
		`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: no-pv}, spec: {policyName: no-pv, validationActions: [Deny]}}`)
	o.Apply(cluster.Claim("huge", "stowage-growing", "320Ti", ""),
		cluster.Claim("huge-at-once", o.Class("growing-at-once", "stowage-growing", ""), "320Ti", ""),
		cluster.Claim("no-pool", o.Class("no-pool", "stowage-mistyped", ""), "8Mi", ""),
		cluster.Claim("no-node", o.Class("no-node", "stowage-local", cluster.OnlyOn("node9")), "8Mi", ""),
		cluster.Claim("dead-node", "stowage-local", "8Mi", ""))
	o.Kubectl("annotate", "pvc/dead-node", "volume.kubernetes.io/selected-node=node9")
	for claim, reason := range map[string]string{
		"huge":         `asks for 320Ti, and the most that any node can give in pool "growing" is \d+Mi`,
		"huge-at-once": "asks for 320Ti",
		"no-pool":      `the agents do not serve the pool "mistyped"`,
		"no-node":      "outside the class's allowedTopologies",
		"dead-node":    "node node9 has left the cluster, so the claim is rescheduled",
	} {
		o.AwaitEvent(claim, reason)
	}
	o.Run(pod{Name: "dead-node", Volume: cluster.Claimed("dead-node")})

	o.Apply(cluster.Claim("vetoed", o.Class("vetoed", "stowage-local", ""), "8Mi", ""))
	o.AwaitEvent("vetoed", "its PersistentVolume cannot be created.* not in this cluster")
	o.Delete("validatingadmissionpolicybinding/no-pv", "validatingadmissionpolicy/no-pv", "storageclass/no-pool")
	o.Bound("vetoed")
}

func aReboundVolumeShowsItsNewClaim(o operator) {
	t := o.T
	class := o.Class("retained", "stowage-local", "reclaimPolicy: Retain, "+cluster.OnlyOn("node1"))
	o.Apply(cluster.Claim("first", class, "8Mi", ""))
	pv := o.Bound("first")
	o.Delete("pvc/first")
	o.Await("pv/"+pv, "{.status.phase}", "Released")
	rows, err := o.ls("-n", o.Name, "--pool", "local")
	require.NoError(t, err)
	require.Equal(t, []string{"node1 local " + pv + " pv rebound/first"}, rows)

	heir := o.Cluster.Namespace(t, "heir")
	o.Kubectl("patch", "pv", pv, "--type=json", `--patch=[{"op": "remove", "path": "/spec/claimRef"}]`)
	heir.Apply(cluster.Claim("second", class, "8Mi", "volumeName: "+pv))
	heir.Bound("second")
	o.AwaitOutput("Claim: +heir/second", "--namespace=stowage", "exec", o.AgentOn(o.Nodes[0]), "--", "/stowage", "--pool=local", "describe", pv)
	require.Contains(t, o.stowage("volumes", "list", "-n", "heir"), pv)
	require.NotContains(t, o.stowage("volumes", "list", "-n", o.Name), pv)
	heir.Delete("pvc/second")
}

func theDriverAnswersForTheNodeInTheAgentsPod(o operator) {
	t, node := o.T, o.Nodes[0]
	inPod := func(args ...string) (string, error) {
		return o.System().Try("", append([]string{"exec", o.AgentOn(node), "--", "/stowage"}, args...)...)
	}
	node.Driver(t, "loose").OK("provision", harness.Named("by-hand", "size", "1Mi"))
	for command, want := range map[string]string{"ls": "by-hand", "df": "100Mi", "doctor": "no fault"} {
		output, err := inPod("--pool", "loose", command)
		require.NoError(t, err)
		require.Contains(t, output, want)
	}
	_, err := inPod("ls")
	require.ErrorContains(t, err, "say which pool with --pool; the agent has [broken, failing, fast,")

	_, err = o.Stowage("exec", "--node", node.Name, "--pool", "loose", "--", "rm", "mistyped")
	require.ErrorContains(t, err, `has no volume "mistyped"`)
	o.stowage("exec", "--node", node.Name, "--pool", "loose", "--", "rm", "by-hand")
	require.NotContains(t, node.Driver(t, "loose").Names(), "by-hand")
}
