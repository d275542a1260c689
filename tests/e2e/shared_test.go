//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

func TestGlusterFSIsWrittenFromBothNodesAtOnce(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "gluster")
	class := i.Class("gluster-private", "stowage-gluster", "allowVolumeExpansion: true, parameters: {gidMin: '7000', mode: '2770'}")
	i.Apply(cluster.Claim("data", class, "16Mi", "accessModes: [ReadWriteMany]"))
	pv := i.Bound("data")
	require.Equal(t, "7000", i.Get("pv/"+pv, `{.metadata.annotations.pv\.beta\.kubernetes\.io/gid}{.spec.nodeAffinity}`))

	// Each writes until it has seen the other's work. Only the PV's group lets them in.
	writer := func(name, other string) pod {
		return pod{Name: name, Node: name, Volume: cluster.Claimed("data"), Spec: "securityContext: {runAsUser: 1000, runAsGroup: 1000}",
			Container: `command: [sh, -ec, "until [ -s /data/` + other + ` ]; do hostname >/data/` + name + `; sleep 0.1; done; hostname >/data/` + name + `; sleep 1d"]`}
	}
	i.Run(writer("node1", "node2"), writer("node2", "node1"))
	for _, name := range []string{"node1", "node2"} {
		i.AwaitOutput("^node1\nnode2$", "exec", name, "--", "cat", "/data/node1", "/data/node2")
	}

	i.Resize("data", "64Mi")
	i.Await("pvc/data", "{.status.capacity.storage}", "64Mi")
	require.Equal(t, 64, i.MebibytesIn("node2"))
	i.Delete("pods,pvc", "--all")
	i.AwaitGone("pv/" + pv)
	require.Empty(t, harness.Run(t, "find", servers.GetGluster(t).Brick("gv0")+"/gluster", "-mindepth", "2"))
	for _, node := range i.Nodes {
		node.AwaitReleased(t, "gluster")
	}
}

func TestAnRBDVolumeMovesOnceItsFirstPodIsGone(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "rbd")
	i.Apply(cluster.Claim("data", "stowage-ceph", "16Mi", ""))
	i.Run(pod{Name: "first", Node: "node1", Volume: cluster.Claimed("data")})
	i.Exec("first", "echo hello >/data/file")

	i.Apply(pod{Name: "second", Node: "node2", Volume: cluster.Claimed("data")}.Manifest())
	i.AwaitEvent("second", "node node1 has the volume")
	i.Delete("pod/first")
	i.AwaitRunning("second")
	require.Equal(t, "hello", i.Exec("second", "cat /data/file"))

	pv := i.Bound("data")
	key := i.Get("pv/"+pv, "{.metadata.annotations.stowage/key}")
	require.Contains(t, servers.GetCeph(t).Admin(t, "rbd ls"), key)
	i.Delete("pods,pvc", "--all")
	i.AwaitGone("pv/" + pv)
	require.NotContains(t, servers.GetCeph(t).Admin(t, "rados -p rbd ls"), key)
	for _, node := range i.Nodes {
		node.AwaitReleased(t, "ceph")
	}
}

func TestAPortworxClaimServesAPod(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "portworx")
	harness.Run(t, "cmp", i.Nodes[0].Path(cluster.PluginDir+"/stowage~px/px"), harness.Program("stowage"))
	i.Apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data, labels: {app: ledger}},
  spec: {storageClassName: stowage-px, accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Mi}}}}`)
	i.Run(pod{Name: "writer", Node: "node1", Volume: cluster.Claimed("data")})
	i.Exec("writer", "echo hello >/data/file")
	require.Equal(t, "1Gi", i.Get("pvc/data", "{.status.capacity.storage}"))
	require.Contains(t, portworx.Volumes(t), `"app":"ledger"`)

	i.Delete("pod/writer")
	i.Nodes[0].AwaitReleased(t, "px")
	i.Run(pod{Name: "reader", Node: "node1", Volume: cluster.Claimed("data")})
	require.Equal(t, "hello", i.Exec("reader", "cat /data/file"))
	pv := i.Bound("data")
	i.Delete("pods,pvc", "--all")
	i.AwaitGone("pv/" + pv)
	require.NotContains(t, portworx.Volumes(t), "ledger")
}

func TestPodsKeepTheirFUSEClientsWhenTheAgentsAndKubeletsRestart(t *testing.T) {
	i := newInstallation(t, "restarts")
	// Through CSI it is the agent that starts the clients. They are on the other node, so that they share none with the kubelet's.
	var pods []pod
	for class, node := range map[string]string{"gluster": "node1", "ceph": "node1", "gluster-csi": "node2", "ceph-csi": "node2"} {
		i.Apply(cluster.Claim(class, "stowage-"+class, "16Mi", ""))
		pods = append(pods, pod{Name: class, Node: node, Volume: cluster.Claimed(class)})
	}
	i.Run(pods...)
	i.System().Delete("pods", "--all")
	i.AwaitAgents()
	i.Nodes[0].Kubelet.Kill(t)
	i.Nodes[0].Kubelet.Start(t)
	i.Nodes[0].AwaitReady(t)
	for _, p := range pods {
		i.AwaitOutput("^alive$", "exec", p.Name, "--", "sh", "-ec", "echo alive >/data/file; sync /data/file; cat /data/file")
	}
	// An image's name has its claim's UID in it.
	mapped := []string{i.Get("pvc/ceph", "{.metadata.uid}"), i.Get("pvc/ceph-csi", "{.metadata.uid}")}
	for _, uid := range mapped {
		require.Contains(t, harness.Run(t, "losetup", "--list"), uid)
	}
	i.Delete("pods,pvc", "--all")
	i.awaitNoVolumes("gluster")
	i.awaitNoVolumes("ceph")
	for _, uid := range mapped {
		require.NotContains(t, harness.Run(t, "losetup", "--list"), uid, "the new agent finds the loop device that the old one set up")
	}
}
