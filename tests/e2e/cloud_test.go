//go:build e2e

package e2e

import (
	"maps"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/clouds"
	"stowage/tests/internal/cluster"
)

func TestACloudDiskFollowsItsPodThroughTheControllerManager(t *testing.T) {
	i := newInstallation(t, "cloud")
	cloud := clouds.NewGCE(t, clouds.NewMachines(t, map[string]string{"node1": "b", "node2": "b", "other": "c"}))
	for _, node := range i.Nodes {
		node.Shell(t, "mount --bind "+cloud.Sysfs(node.Name)+"/class/block /sys/class/block")
		i.Kubectl("label", "node", node.Name, "topology.kubernetes.io/region=europe-west1", "topology.kubernetes.io/zone="+clouds.GCEZone+"b")
	}
	pools := maps.Clone(installedPools)
	pools["gce"] = cloud.Pool
	i.apply(pools)
	i.AwaitAgents()

	i.Apply(cluster.Claim("data", "stowage-gce", "100Mi", ""))
	i.Run(pod{Name: "first", Node: "node1", Volume: cluster.Claimed("data")})
	i.Exec("first", "echo hello >/data/file")
	pv := i.Bound("data")
	require.Equal(t, "1Gi europe-west1-b europe-west1 europe-west1-b",
		i.Get("pv/"+pv, `{.spec.capacity.storage} {.metadata.labels.topology\.kubernetes\.io/zone} {.spec.nodeAffinity..values[0]}`))
	i.AwaitEvent("first", "Attach succeeded")

	i.Delete("pod/first")
	i.Run(pod{Name: "second", Node: "node2", Volume: cluster.Claimed("data")})
	require.Equal(t, "hello", i.Exec("second", "cat /data/file"))
	require.Equal(t, "node2", i.Nodes[0].Driver(t, "gce").Describe(pv).AttachedTo)

	i.Delete("pods,pvc", "--all")
	i.AwaitGone("pv/" + pv)
	require.Zero(t, cloud.Disks("")+cloud.Plugged())
	i.install()
}
