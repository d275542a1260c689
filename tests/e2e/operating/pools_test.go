//go:build e2e

package operating

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/resource"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

const mebibyte = 1 << 20

// TestOneInstallation has a pool for each of its cases, so that they can run at once.
func TestOneInstallation(t *testing.T) {
	o := newOperator(t, "pools")
	first, second := o.Nodes[0], o.Nodes[1]
	for _, node := range o.Nodes {
		for _, disk := range []string{"nvme", "flaky", "shared", "failing", "growing"} {
			o.mountDisk(node, disk, 100)
		}
		node.Shell(t, "mkdir /var/lib/broken; mount -t tmpfs -o ro tmpfs /var/lib/broken")
	}
	o.mountDisk(first, "pair", 110)
	o.mountDisk(second, "pair", 270)
	o.Kubectl("label", "node", second.Name, "disk=nvme")
	o.helm("install", "pools: ["+strings.Join([]string{
		pool("broken", "broken", image),
		pool("fast", "nvme", image+", nodes: {disk: nvme}"),
		pool("flaky", "flaky", image),
		pool("failing", "failing", image),
		pool("growing", "growing", image),
		pool("pair", "pair", image),
		pool("thin", "shared", "backend: image, settings: {keepFree: 0, thin: true}"),
		pool("loose", "shared", "backend: dir, settings: {overcommit: true}"),
		pool("local", "stowage", image),
	}, ",")+"]")
	defer o.leave()

	t.Run("at once", func(t *testing.T) {
		for name, test := range map[string]func(operator){
			"chosen": aPoolFollowsItsNodesLabels, "broken": aBrokenPoolSaysWhy, "absent": aDiskGoesAndComesBack,
			"readonly": aReadOnlyDiskSendsItsClaimsElsewhere, "overcommit": theSchedulerIsToldWhatProvisionAccepts,
			"pair": aPodGoesWhereAllOfItsClaimsFit, "growth": aMistakenGrowthCanBeTakenBack, "named": aPodThatNamesItsNodeGetsItsClaim,
			"single": readWriteOncePodIsEnforcedOnTheNode, "spellings": whatPeopleBringFromOtherClassesWorks,
			"stalled": aClaimThatWaitsSaysWhy, "rebound": aReboundVolumeShowsItsNewClaim, "inside": theDriverAnswersForTheNodeInTheAgentsPod,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				o := newOperator(t, name)
				defer o.Delete("pods,pvc", "--all")
				test(o)
			})
		}
	})
	t.Run("off", func(t *testing.T) { theCommandsTellTheTruthWithANodeOff(newOperator(t, "off")) })
}

func aPoolFollowsItsNodesLabels(o operator) {
	t, first := o.T, o.Nodes[0]
	o.awaitOffers("stowage-fast", "node2")
	pv := o.start("old", "stowage-fast", "16Mi", pod{Spec: cluster.PrefersFirst})
	require.Equal(t, "node2", o.nodeOf("old"))
	require.NoDirExists(t, first.Path(cluster.PluginDir+"/stowage~fast"))
	require.NoDirExists(t, first.Path("/var/lib/nvme/fast"))
	o.Exec("old", "echo kept >/data/file")

	agents := o.System().Get("pods", "{.items[*].status.containerStatuses[0].containerID}")
	o.Kubectl("label", "node", "node1", "disk=nvme")
	o.Kubectl("label", "node", "node2", "disk-")
	o.awaitOffers("stowage-fast", "node1")
	require.Equal(t, agents, o.System().Get("pods", "{.items[*].status.containerStatuses[0].containerID}"), "no agent has restarted")
	o.start("new", "stowage-fast", "16Mi", pod{})
	require.Equal(t, "node1", o.nodeOf("new"))
	o.Apply(pod{Name: "inline", Node: "node2", Volume: "flexVolume: {driver: stowage/fast, options: {size: 4Mi}}"}.Manifest())
	o.AwaitEvent("inline", "node node2 lacks the labels .* takes no new volumes")
	rows, err := o.df("--pool", "fast")
	require.NoError(t, err)
	require.Equal(t, [2]bool{true, false}, [2]bool{rows["node2/fast"].Healthy, rows["node2/fast"].TakesVolumes})
	require.True(t, rows["node1/fast"].TakesVolumes)

	o.Delete("pod/old", "pod/inline")
	o.Run(pod{Name: "again", Volume: cluster.Claimed("old")})
	require.Equal(t, "kept", o.Exec("again", "cat /data/file"))
	o.Delete("pod/again", "pvc/old")
	o.AwaitGone("pv/" + pv)
}

func aBrokenPoolSaysWhy(o operator) {
	o.AwaitEvent("node1", `pool "broken" takes no new volumes on this node: .*read-only`)
	o.AwaitOutput(`(?s)stowage_pool_available{pool="broken"} 0.*stowage_pool_available{pool="local"} 1.*stowage_pool_healthy{pool="broken"} 0`, o.MetricsOf(o.Nodes[0])...)
	o.awaitOffers("stowage-broken", "")
	o.Apply(cluster.Claim("unserved", "stowage-broken", "8Mi", ""))
	o.AwaitEvent("unserved", `no node offers the pool "broken"`)
	output, err := o.Stowage("doctor", "--pool", "broken")
	require.Error(o.T, err)
	require.Regexp(o.T, `(?s)fault: node1, pool broken: installation: .*read-only.*fault: node2, pool broken.*claims: broken/unserved: it is not bound`, output)
	require.Contains(o.T, o.stowage("doctor", "--pool", "thin"), "No fault was found.")
}

func aDiskGoesAndComesBack(o operator) {
	t, node := o.T, o.Nodes[0]
	kept := o.start("kept", "stowage-flaky", "8Mi", pod{Node: node.Name})
	doomed := o.start("doomed", "stowage-flaky", "8Mi", pod{Node: node.Name})
	o.Delete("pod/kept", "pod/doomed")
	node.AwaitReleased(t, "flaky")
	node.Shell(t, "umount /var/lib/flaky")

	const cause = `the data of pool "flaky" is not in /var/lib/flaky/flaky; mount`
	o.Delete("pvc/doomed")
	o.AwaitEvent(doomed, cause)
	o.Apply(pod{Name: "waiter", Volume: cluster.Claimed("kept")}.Manifest())
	o.AwaitEvent("waiter", "kubectl stowage exec --node node1 --pool flaky -- install --new-storage")
	o.start("fresh", "stowage-flaky", "8Mi", pod{Spec: cluster.PrefersFirst})
	require.Equal(t, "node2", o.nodeOf("fresh"))
	require.Empty(t, node.Shell(t, "ls -A /var/lib/flaky"))
	rows, err := o.ls("--pool", "flaky", "--node", node.Name)
	require.ErrorContains(t, err, cause)
	require.Contains(t, rows, "node1 flaky "+kept+" unknown absent/kept")
	output, _ := o.Stowage("uninstall", "--pool", "flaky", "--dry-run")
	require.Contains(t, output, "in the way: node node1, pool flaky: "+cause)

	node.Shell(t, "mount --bind /run/disks/flaky /var/lib/flaky")
	o.AwaitEvent(node.Name, `pool "flaky" is available again`)
	o.AwaitGone("pv/" + doomed)
}

func aReadOnlyDiskSendsItsClaimsElsewhere(o operator) {
	t, node := o.T, o.Nodes[0]
	o.awaitOffers("stowage-failing", "node. node.")
	node.Shell(t, "mount -o remount,ro /run/disks/failing")
	defer node.Shell(t, "mount -o remount,rw /run/disks/failing")
	o.start("app", "stowage-failing", "8Mi", pod{Spec: cluster.PrefersFirst})
	require.Equal(t, "node2", o.nodeOf("app"))
	o.awaitOffers("stowage-failing", "node2")
	rows, _ := o.df("--pool", "failing")
	require.Zero(t, rows["node1/failing"].Free)
	require.Contains(t, rows["node1/failing"].Problem, "read-only")
	output, _ := o.Stowage("doctor", "--pool", "failing", "--node", node.Name)
	require.Contains(t, output, "fault: node1, pool failing: disk: /var/lib/failing/failing: it is read-only")
}

func theSchedulerIsToldWhatProvisionAccepts(o operator) {
	o.start("thin", "stowage-thin", "1Gi", pod{})
	o.start("loose", "stowage-loose", "10Gi", pod{})
	rows, err := o.df("--node", "node1", "--pool", "thin")
	require.NoError(o.T, err)
	require.Len(o.T, rows, 1)

	// Both pools are on one disk of 100 MiB on each node.
	var published int64
	for _, class := range []string{"stowage-thin", "stowage-loose"} {
		for size := range strings.FieldsSeq(o.System().Get("csistoragecapacities", `{.items[?(@.storageClassName=="`+class+`")].capacity}`)) {
			published += new(resource.MustParse(size)).Value()
		}
	}
	require.InDelta(o.T, 180*mebibyte, published, 20*mebibyte)
}

func aPodGoesWhereAllOfItsClaimsFit(o operator) {
	twoClaims := func(name, spec string) string {
		return strings.Replace(pod{Name: name, Volume: cluster.Claimed(name + "-a"), Spec: spec}.Manifest(),
			"volumes: [", "volumes: [{name: second, "+cluster.Claimed(name+"-b")+"}, ", 1)
	}
	o.awaitOffers("stowage-pair", "node. node.")
	o.Apply(cluster.Claim("app-a", "stowage-pair", "64Mi", ""), cluster.Claim("app-b", "stowage-pair", "64Mi", ""), twoClaims("app", cluster.PrefersFirst))
	o.AwaitRunning("app")
	require.Equal(o.T, "node2", o.nodeOf("app"))

	// A claim that is bound already cannot be moved, but it can be named.
	o.Apply(cluster.Claim("tied-a", o.Class("pair-first", "stowage-pair", cluster.OnlyOn("node1")), "64Mi", ""))
	o.Bound("tied-a")
	o.Apply(cluster.Claim("tied-b", "stowage-pair", "64Mi", ""), twoClaims("tied", ""))
	o.AwaitEvent("tied-b", "claim tied-a ties pod tied to node node1, .* delete claim tied-a")
}

func aMistakenGrowthCanBeTakenBack(o operator) {
	t := o.T
	pv := o.start("typo", "stowage-growing", "16Mi", pod{})
	o.Exec("typo", "echo kept >/data/file")
	restart := func() {
		o.Delete("pod/typo")
		o.Run(pod{Name: "typo", Volume: cluster.Claimed("typo")})
		require.Equal(t, "kept", o.Exec("typo", "cat /data/file"))
	}
	lowerTo := func(size string) {
		o.Resize("typo", size)
		o.Await("pv/"+pv, "{.spec.capacity.storage}", size)
		restart()
		o.Await("pvc/typo", "{.status.capacity.storage} {.status.allocatedResources.storage}{.status.conditions}", size+" "+size)
	}
	o.Resize("typo", "16Gi")
	o.Await("pv/"+pv, "{.spec.capacity.storage}", "16Gi")
	o.Await("pvc/typo", "{.status.conditions[?(@.type==\"FileSystemResizePending\")].status}", "True")
	lowerTo("32Mi")
	require.Greater(t, o.MebibytesIn("typo"), 20)

	// This time the pod restarts first, for which the kubelet must be told that the growth is done.
	o.Resize("typo", "32Gi")
	o.Await("pv/"+pv, "{.spec.capacity.storage}", "32Gi")
	restart()
	o.AwaitEvent("typo", "could not grow to 32Gi, and is mounted with its 32Mi")
	o.Await("pvc/typo", "{.status.capacity.storage}", "32Mi")
	lowerTo("64Mi")
	require.Greater(t, o.MebibytesIn("typo"), 48)
}

func theCommandsTellTheTruthWithANodeOff(o operator) {
	t, off := o.T, o.Nodes[1]
	here, there := o.start("here", "stowage-local", "8Mi", pod{Node: "node1"}), o.start("there", "stowage-local", "8Mi", pod{Node: off.Name})
	o.Delete("pod/there")
	o.Run(pod{Name: "inline", Node: "node1", VolumeName: "state", Volume: "flexVolume: {driver: stowage/local, options: {size: 4Mi}}"})
	driver := []string{"exec", "--node", "node1", "--pool", "local", "--"}
	o.stowage(append(driver, "snapshot", "create", here, "monday")...)
	o.stowage(append(driver, "provision", harness.Named("lost.local", "size", "4Mi", "kubernetes.io/claim", "off/lost"))...)
	onFirst := []string{"node1 local " + here + " claim off/here", "node1 local off/state inline ", "node1 local monday snapshot off/here", "node1 local lost.local orphan off/lost"}
	rows, err := o.ls("-n", "off")
	require.NoError(t, err)
	require.ElementsMatch(t, append(onFirst, "node2 local "+there+" claim off/there"), rows)

	off.PowerOff(t)
	rows, err = o.ls("-n", "off")
	require.ErrorContains(t, err, "the list may be incomplete: node node2")
	require.ElementsMatch(t, append(onFirst, "node2 local "+there+" unknown off/there"), rows)
	pools, err := o.df()
	require.ErrorContains(t, err, "did not answer")
	require.NotEmpty(t, pools["node2/"].Problem)
	require.True(t, pools["node1/local"].Healthy)
	require.False(t, pools["node1/broken"].Healthy)
	require.Equal(t, poolRow{Node: "node1", Pool: "fast", Size: 100 * mebibyte, Free: pools["node1/fast"].Free, Healthy: true, TakesVolumes: true}, pools["node1/fast"])
	require.Equal(t, []string{"loose"}, pools["node1/thin"].SharesDiskWith)
	output, err := o.Stowage("doctor")
	require.Error(t, err)
	require.Regexp(t, `(?s)fault: node1, pool broken.*fault: node2: agent: .*warning: node1, pool local: orphans: lost.local`, output)
	output, err = o.Stowage("uninstall", "--pool", "thin")
	require.Error(t, err)
	require.Contains(t, output, "in the way: node node2")

	// Its disks were in memory. The advice for that is what lets its pools be uninstalled.
	off.Boot(t)
	off.AwaitReady(t)
	o.AwaitAgents()
	for _, name := range []string{"fast", "flaky", "failing", "growing", "pair", "thin", "loose"} {
		harness.Await(t, func() error {
			_, err := o.Stowage("exec", "--node", off.Name, "--pool", name, "--", "install", "--new-storage")
			return err
		})
	}
	o.Delete("pods,pvc", "--all")
}
