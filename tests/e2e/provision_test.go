//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
)

func TestTheLifeOfAClaim(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "life")
	node := i.Nodes[1]
	i.Apply(cluster.Claim("data", "stowage-local", "20M", ""))
	i.Run(pod{Name: "writer", Node: node.Name, Volume: cluster.Claimed("data")})
	i.Exec("writer", "echo hello >/data/file")

	name := i.Bound("data")
	pv := "pv/" + name
	require.Equal(t, "pvc-"+i.Get("pvc/data", "{.metadata.uid}")+".local", name)
	require.Equal(t, `20Mi ["ReadWriteOnce"] Delete ext4 stowage/local local node2`, i.Get(pv,
		"{.spec.capacity.storage} {.spec.accessModes} {.spec.persistentVolumeReclaimPolicy} {.spec.flexVolume.fsType} {.spec.flexVolume.driver} {.metadata.labels.stowage/pool} {.spec.nodeAffinity..values[0]}"))
	stored := node.Driver(t, "local").Describe(name)
	require.Equal(t, "life/data", stored.Claim)
	for _, annotation := range []string{`"Provisioner_Id":""`, `"kubernetes.io/createdby":"flex-dynamic-provisioner"`, `"stowage/key":"` + stored.Key} {
		require.Contains(t, i.Get(pv, "{.metadata.annotations}"), annotation)
	}
	i.AwaitOutput(`stowage_persistentvolumeclaim_provision_total{class="stowage-local",source=""} [1-9]`, i.MetricsOf(node)...)

	i.Resize("data", "64Mi")
	i.AwaitEvent("writer", "next mount finishes the growth|NodeExpandVolume succeeded for volume \""+name)
	i.Delete("pod/writer")
	i.Run(pod{Name: "reader", Volume: cluster.Claimed("data")})
	require.Equal(t, "hello", i.Exec("reader", "cat /data/file"))
	i.Await("pvc/data", "{.status.capacity.storage}", "64Mi")
	require.Greater(t, i.MebibytesIn("reader"), 50)

	i.Delete("pod/reader", "pvc/data")
	i.AwaitGone(pv)
	require.Empty(t, i.stored(node, "local"))
}

func TestRetainedVolumesStayUntilTheyAreDestroyed(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "retained")
	node := i.Nodes[0]
	class, err := i.Cluster.Try("", "stowage", "class", "storage-class=keep", "parameters.mode=0750")
	require.NoError(t, err)
	i.Apply(class)
	var names []string
	for _, claim := range []string{"released", "available", "held"} {
		i.Apply(cluster.Claim(claim, "keep", "8Mi", ""))
		i.Run(pod{Name: claim, Node: node.Name, Volume: cluster.Claimed(claim)})
		names = append(names, i.Bound(claim))
	}
	require.Equal(t, "750", i.Exec("held", "stat -c %a /data"))
	i.Delete("pod/released", "pod/available", "pvc/released", "pvc/available")
	i.Await("pv/"+names[1], "{.status.phase}", "Released")
	i.Kubectl("patch", "pv", names[1], "--type=json", `--patch=[{"op": "remove", "path": "/spec/claimRef"}]`)
	i.Await("pv/"+names[0], "{.status.phase}", "Released")
	require.ElementsMatch(t, names, i.stored(node, "local"))

	want := map[string]any{
		"name": names[0], "capacity": float64(8 << 20), "driver": "stowage/local", "pool": "local",
		"node": node.Name, "claim": "retained/released", "status": "Released", "retained": true,
	}
	listed, err := i.volumes("list")
	require.NoError(t, err)
	require.Contains(t, listed, want)
	described, err := i.volumes("describe", names[0], "absent")
	require.ErrorContains(t, err, "not found")
	require.Equal(t, want, described[0])
	table, err := i.Cluster.Try("", "stowage", "volumes", "describe", names[2])
	require.NoError(t, err)
	require.Regexp(t, `^NAME +CAPACITY +POOL +NODE +CLAIM +STATUS +RETAINED\n\S+ +8Mi +local +node1 +retained/held +Bound +true$`, table)

	results, err := i.volumes(append([]string{"destroy", "absent"}, names...)...)
	require.ErrorContains(t, err, "1 of 4 volumes failed")
	for n, outcome := range []string{"missing", "destroyed", "destroyed", "failed"} {
		require.Equal(t, outcome, results[n]["outcome"], results[n])
	}
	require.Contains(t, results[3]["error"], "bound to claim retained/held")
	require.Equal(t, names[2:], i.stored(node, "local"))
	require.Equal(t, "Retain", i.Get("pv/"+names[2], "{.spec.persistentVolumeReclaimPolicy}"))
	_, err = i.volumes("destroy", names[0])
	require.NoError(t, err)
}

func TestAStatefulSetsPodsComeBackToTheirData(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "stateful")
	i.Apply(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {replicas: 3, podManagementPolicy: Parallel, selector: {matchLabels: {app: db}},
  template: {metadata: {labels: {app: db}}, spec: {containers: [{name: main, image: ` + cluster.Image + `, volumeMounts: [{name: data, mountPath: /data}]}]}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {storageClassName: stowage-local, accessModes: [ReadWriteOnce], resources: {requests: {storage: 8Mi}}}}]}}`)
	pods := []string{"db-0", "db-1", "db-2"}
	for _, name := range pods {
		i.AwaitRunning(name)
		i.Exec(name, "hostname >>/data/who")
	}
	i.Delete("pods", "--all")
	for _, name := range pods {
		i.AwaitRunning(name)
		require.Equal(t, name, i.Exec(name, "cat /data/who"))
	}
}

func TestAClaimTooLargeForOneNodeLandsOnTheOther(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "capacity")
	i.Apply(cluster.Claim("large", "stowage-small", "150Mi", ""))
	i.Run(pod{Name: "large", Volume: cluster.Claimed("large"), Spec: cluster.PrefersFirst})
	require.Equal(t, "node2", i.Get("pod/large", "{.spec.nodeName}"))
	require.NotContains(t, i.Kubectl("get", "events"), "ProvisioningFailed", "the scheduler knew beforehand")

	// As if the scheduler had gone by a figure that was out of date.
	i.Apply(cluster.Claim("misplaced", "stowage-small", "150Mi", ""))
	i.Kubectl("annotate", "pvc/misplaced", "volume.kubernetes.io/selected-node=node1")
	i.AwaitEvent("misplaced", "on node node1, .* 150Mi is needed")
	i.Run(pod{Name: "misplaced", Volume: cluster.Claimed("misplaced")})
	require.Len(t, i.stored(i.Nodes[1], "small"), 2)

	i.Apply(cluster.Claim("nowhere", "stowage-small", "150Mi", ""), pod{Name: "nowhere", Volume: cluster.Claimed("nowhere")}.Manifest())
	i.AwaitEvent("nowhere", `2 node\(s\) did not have enough free storage`)
	i.Delete("pod/large", "pvc/large")
	i.AwaitRunning("nowhere")
}

func TestWhatCannotBeHonouredIsRefusedWithAnEvent(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "refusals")
	plain := i.Class("immediate", "stowage-local", "")
	cases := []struct{ class, spec, why string }{
		{plain, "selector: {matchLabels: {a: b}}", "remove selector"},
		{plain, "volumeMode: Block", "does not support block"},
		{plain, "dataSource: {kind: VolumeSnapshot, apiGroup: snapshot.storage.k8s.io, name: s}", "remove dataSource"},
		{plain, "accessModes: [ReadWriteMany]", "cannot be ReadWriteMany"},
		{i.Class("options", "stowage-local", "mountOptions: [noatime]"), "", "mountOptions"},
		{i.Class("misspelt", "stowage-local", "parameters: {fsTyp: xfs}"), "", `unknown key "fsTyp"; the nearest valid one is "fsType"`},
		{i.Class("one-name", "stowage-local", "parameters: {kubernetes.io/pvOrVolumeName: x}"), "", "cannot be a parameter"},
	}
	for n, c := range cases {
		i.Apply(cluster.Claim(fmt.Sprint("refused-", n), c.class, "8Mi", c.spec))
	}
	for n, c := range cases {
		i.AwaitEvent(fmt.Sprint("refused-", n), c.why)
	}
	for _, node := range i.Nodes {
		require.Empty(t, i.stored(node, "local"))
	}
}

func TestAClonedClaimStartsWithItsSourcesDataOnItsSourcesNode(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "clone")
	i.Apply(cluster.Claim("source", "stowage-local", "16Mi", ""))
	i.Run(pod{Name: "source", Node: "node2", Volume: cluster.Claimed("source")})
	i.Exec("source", "echo shared >/data/file")

	from := "dataSource: {kind: PersistentVolumeClaim, name: source}"
	i.Apply(cluster.Claim("clone", "stowage-local", "48Mi", from))
	i.Run(pod{Name: "clone", Volume: cluster.Claimed("clone"), Spec: cluster.PrefersFirst})
	require.Equal(t, "node2", i.Get("pod/clone", "{.spec.nodeName}"))
	require.Greater(t, i.MebibytesIn("clone"), 32)
	for _, name := range []string{"source", "clone"} {
		i.Exec(name, "hostname >>/data/file")
	}
	require.Equal(t, "shared\nsource", i.Exec("source", "cat /data/file"))

	i.Apply(cluster.Claim("small", i.Class("clone-at-once", "stowage-local", ""), "8Mi", from))
	i.AwaitEvent("small", "cannot be smaller")
	i.Apply(cluster.Claim("foreign", i.Class("clone-elsewhere", "stowage-small", ""), "16Mi", from))
	i.AwaitEvent("foreign", "not in the pool small")
	source := i.Bound("source")
	i.Delete("pod/source", "pvc/source", "pvc/small", "pvc/foreign")
	i.AwaitGone("pv/" + source)
	require.Equal(t, "shared\nclone", i.Exec("clone", "cat /data/file"))
}
