//go:build e2e

package operating

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

// writer never stops writing to its volume, and exits if a write fails.
var writer = pod{Node: "node1", Container: `command: [sh, -ec, "trap exit TERM; while :; do echo x >>/data/beats; sync /data/beats; sleep 0.05; done"]`}

func (o operator) requireUndisturbed(pod string) {
	o.T.Helper()
	o.Exec(pod, `before=$(wc -l </data/beats); until [ $(wc -l </data/beats) -gt $before ]; do sleep 0.05; done`)
	require.Equal(o.T, "0", o.Get("pod/"+pod, "{.status.containerStatuses[0].restartCount}"))
}

func (o operator) requireNothingInstalled() {
	o.T.Helper()
	const kinds = "daemonsets,pods,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
	require.Empty(o.T, o.System().Kubectl("get", kinds, "--selector=app.kubernetes.io/name=stowage", "-o=name"))
	require.Empty(o.T, o.System().Kubectl("get", "storageclasses,csidrivers,csistoragecapacities,leases", "-o=name"))
	for _, node := range o.Nodes {
		require.Empty(o.T, node.Shell(o.T, "ls -A "+cluster.PluginDir))
	}
}

func TestInstallUpgradeAndUninstallWithHelm(t *testing.T) {
	o := newOperator(t, "life")
	good, moved := pool("good", "life", image), pool("moved", "life", image+", csi: true")
	o.helm("install", "pools: ["+good+", "+moved+"]\ndefaultClass: good")
	o.Apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: db}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 8Mi}}}}`)
	db := writer
	db.Name, db.Volume = "db", cluster.Claimed("db")
	o.Run(db)
	pv := o.Bound("db")
	o.start("other", "stowage-moved-csi", "8Mi", pod{Node: "node1"})

	// The root of a pool that has a volume on the first node changes.
	o.helm("upgrade", "pools: ["+good+", "+pool("moved", "elsewhere", image+", csi: true")+"]\ndefaultClass: good")
	o.requireUndisturbed("db")
	o.AwaitEvent("node1", `pool "moved" takes no new volumes on this node: .* its root was /var/lib/life`)
	o.awaitOffers("stowage-moved", "node2")
	o.start("later", "stowage-good", "8Mi", pod{Node: "node1"})

	output, err := o.Stowage("uninstall")
	require.ErrorContains(t, err, "nothing was changed")
	require.Contains(t, output, "in the way: pod life/db uses a volume")
	require.Contains(t, output, "in the way: volume "+pv+" of pool good is mounted on node1")
	o.Delete("pods", "--all")
	o.Nodes[0].AwaitReleased(t, "good")
	o.Nodes[0].AwaitReleased(t, "moved")
	require.Contains(t, o.stowage("uninstall", "--dry-run"), "would remove the driver of pool good on node node2")
	require.Equal(t, "Delete", o.Get("pv/"+pv, "{.spec.persistentVolumeReclaimPolicy}"))

	o.StartSnapshotController(t)
	o.Apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: own}, driver: moved.stowage, deletionPolicy: Delete}`)
	output = o.stowage("uninstall")
	require.Empty(t, o.Kubectl("get", "volumesnapshotclasses", "-o=name"))
	require.Contains(t, output, "kept the data of "+pv+" (claim life/db) in pool good, on node1")
	o.requireNothingInstalled()
	_, err = o.tryHelm("uninstall", "stowage")
	require.NoError(t, err)
	other := o.Bound("other")
	o.Delete("pvc/other", "pv/"+other) // with no agent
	require.Contains(t, o.Nodes[0].Shell(t, "cat /var/lib/life/moved/volumes/*/volume.json"), other)

	o.helm("install", "pools: ["+good+"]")
	o.Run(pod{Name: "reader", Volume: cluster.Claimed("db")})
	require.Equal(t, "x", o.Exec("reader", "head -n 1 /data/beats"))
	o.leave()
}

func TestWhatIsLeftOutOrDeletedByHandCanBeCleanedUp(t *testing.T) {
	o := newOperator(t, "careless")
	kept, dropped := pool("kept", "careless", image), pool("dropped", "careless", image)
	o.apply([]string{kept, dropped})
	class := o.Class("kept-at-once", "stowage-kept", "")
	o.Apply(cluster.Claim("a", class, "8Mi", ""), cluster.Claim("b", o.Class("dropped-at-once", "stowage-dropped", ""), "8Mi", ""))
	a, b := o.Bound("a"), o.Bound("b")

	// A pool is left out, and the plugin directory is mistyped for a while.
	o.apply([]string{kept}, "--plugin-dir=/var/lib/kubelet/volumeplugin")
	o.AwaitEvent("node2", "the kubelet watches another directory, "+cluster.PluginDir)
	o.apply([]string{kept})
	o.awaitOffers("stowage-dropped", "")
	o.Delete("pvc/b")
	o.AwaitEvent(b, `the agents do not serve the pool "dropped"`)
	output, err := o.Stowage("doctor")
	require.Error(t, err)
	require.Contains(t, output, "fault: cluster, pool dropped: class: stowage-dropped: no agent serves its pool")
	require.Contains(t, o.stowage("uninstall", "--pool", "dropped"), "removed the driver of pool dropped on node node1")
	o.Delete("pv/" + b)
	require.Contains(t, o.stowage("doctor"), "No fault was found.")

	// The DaemonSet is deleted before the claims.
	o.System().Delete("daemonset/stowage", "--cascade=foreground")
	o.Delete("pvc/a")
	_, err = o.Stowage("volumes", "destroy", a)
	require.ErrorContains(t, err, "no agent runs")
	require.Contains(t, o.stowage("volumes", "destroy", "--force", a), "forgotten")
	_, err = o.Stowage("uninstall")
	require.ErrorContains(t, err, "no agent runs, so no node's drivers can be removed; install Stowage again")
	o.apply([]string{kept})
	for range 2 {
		o.stowage("uninstall")
		o.requireNothingInstalled()
	}
}

// The released manifests run today's image here, as they do once its tag has moved.
func TestAnUpgradeFromTheReleasedManifestsDisturbsNoPod(t *testing.T) {
	released, err := os.ReadFile("../testdata/released-manifests.yaml")
	require.NoError(t, err)
	for way, upgrade := range map[string]func(operator){
		"kubectl": func(o operator) { o.apply(nil) },
		"helm": func(o operator) {
			flags := []string{"--take-ownership", "--server-side=false"}
			_, err := o.tryHelm(append([]string{"install", "stowage", "../../../install/chart"}, flags...)...)
			require.ErrorContains(o.T, err, "delete daemonset")
			o.System().Delete("daemonset/stowage")
			o.helm("install", "{}", flags...)
		},
	} {
		t.Run(way, func(t *testing.T) {
			o := newOperator(t, "by-"+way)
			o.System().Apply(string(released))
			o.AwaitAgents()
			o.start("db", "stowage-local", "8Mi", writer)
			upgrade(o)
			o.requireUndisturbed("db")
			require.Empty(t, o.System().Get("daemonset/stowage", "{..livenessProbe}{..readinessProbe}"))
			o.start("later", "stowage-local", "8Mi", pod{})
			o.leave()
			o.requireNothingInstalled()
		})
	}
}

func TestAnAgentWithNoAPIServerStillInstallsAndCollects(t *testing.T) {
	o := newOperator(t, "edge")
	cut, node := "10.202.0.0/24", o.Nodes[1]
	harness.Run(t, "ip", "route", "delete", cut) // the second node's pods get no answers
	edge := []string{pool("edge", "edge", image), pool("choosy", "edge", image+", nodes: {kubernetes.io/os: linux}")}
	o.apply(edge)
	requireWorks := func(name string) {
		o.Run(pod{Name: name, Node: node.Name, Volume: "flexVolume: {driver: stowage/edge, options: {size: 4Mi}}"})
		o.AwaitOutput("cannot use the API server .* cannot provision", "--namespace=stowage", "logs", o.AgentOn(node))
		require.Contains(t, o.stowage("doctor", "--node", node.Name), "warning: node2: api: node2: the agent cannot use the API server")
		require.Equal(t, "0", o.System().Get("pod/"+o.AgentOn(node), "{.status.containerStatuses[0].restartCount}"))
	}
	requireWorks("unreachable")
	o.Apply(cluster.Claim("pinned", "stowage-edge", "8Mi", ""), pod{Name: "pinned", Volume: cluster.Claimed("pinned"), Spec: "nodeName: " + node.Name}.Manifest())
	o.AwaitEvent("pinned", "pod pinned names node node2, which has not taken the claim")
	require.NoDirExists(t, node.Path(cluster.PluginDir+"/stowage~choosy"), "the node's labels are not known")
	harness.Run(t, "ip", "route", "add", cut, "via", node.IP)
	o.awaitOffers("stowage-choosy", "node. node.")
	o.AwaitRunning("pinned")

	// KubeEdge gives a pod neither the server's address nor a token. A killed call has left something meanwhile.
	pinned := o.Bound("pinned")
	o.Delete("pods,pvc", "--all")
	o.AwaitGone("pv/" + pinned)
	_, err := node.Try("STOWAGE_FAULT=kill:staged " + harness.Program("stowage-faults") + ` --pool edge mount /run/m '{"name": "cut", "size": "4Mi"}'`)
	require.Error(t, err)
	o.System().Kubectl("patch", "daemonset/stowage", `--patch={"spec": {"template": {"spec": {"automountServiceAccountToken": false}}}}`)
	o.AwaitAgents()
	harness.Await(t, func() error { _, err := node.Try("! grep edge/staging /proc/self/mountinfo"); return err })
	requireWorks("unconfigured")
	o.leave()
	o.requireNothingInstalled()
}
