//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/driver/pool"
	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func (i installation) restartAgent(node *cluster.Node) {
	i.T.Helper()
	i.System().Delete("pod/" + i.AgentOn(node))
	i.AwaitAgents()
}

func TestACSIPoolWorksOnANodeWithNoPluginDirectory(t *testing.T) {
	i := newInstallation(t, "no-flex")
	node := i.Nodes[1]
	restartAfter := func(script string) {
		node.Kubelet.Kill(t)
		node.Shell(t, script)
		node.Kubelet.Start(t)
		node.AwaitReady(t)
		i.restartAgent(node)
	}
	restartAfter("mount -t tmpfs -o ro tmpfs " + cluster.PluginDir)
	defer restartAfter("umount " + cluster.PluginDir + "; rm -rf " + pool.CSIOnlyDir)

	i.Apply(cluster.Claim("data", "stowage-dual-csi", "8Mi", ""))
	i.Run(pod{Name: "app", Node: node.Name, Volume: cluster.Claimed("data")})
	i.Exec("app", "echo hello >/data/file")
	i.System().AwaitOutput("^stowage-dual-csi$", "get", "csistoragecapacities", "--selector=stowage/pool=dual",
		`-o=jsonpath={.items[?(@.metadata.ownerReferences[0].name=="node2")].storageClassName}`)
	for want, command := range map[string][]string{"No fault": {"doctor"}, "no-flex/data": {"exec", "--", "ls"}} {
		output, err := i.Stowage(append([]string{command[0], "--node=" + node.Name, "--pool=dual"}, command[1:]...)...)
		require.NoError(t, err)
		require.Contains(t, output, want)
	}
	i.AwaitEvent(node.Name, `pool "local" takes no new volumes .* give the pool .csi: true`)
	pv := i.Bound("data")
	i.Delete("pods,pvc", "--all")
	i.AwaitGone("pv/" + pv)
}

// kill says in which run of the driver the agent dies: before the driver starts, after it
// has finished but before its reply is read, or together with it at one of its checkpoints.
type kill struct{ verb, moment string }

// fatalDriver stands in for the installed driver until the next agent puts that back.
const fatalDriver = `#!/bin/sh
case "$*" in "%s "*) ;; *) exec "${0%%/*}/.real" "$@" ;; esac
case %s in
before) ;;
after) "${0%%/*}/.real" "$@" >/dev/null ;;
*) STOWAGE_FAULT=kill:%[2]s "${0%%/*}/.real" "$@" >/dev/null; [ $? = 137 ] || exit 1 ;;
esac
kill -9 $PPID
`

// killing has the first node's agent killed in what start sets off. It starts a new one, which spares the kubelet's back-off.
func (i installation) killing(k kill, start func()) {
	i.T.Helper()
	if k.verb == "" {
		start()
		return
	}
	i.T.Log("killing the agent in", k.verb, "at:", k.moment)
	node, dir := i.Nodes[0], cluster.PluginDir+"/stowage~fenced/"
	require.NoError(i.T, os.WriteFile(node.Path("/run/fatal"), fmt.Appendf(nil, fatalDriver, k.verb, k.moment), 0o644))
	node.Shell(i.T, fmt.Sprintf("cd %s; cp %s .new; mv .new .real; install /run/fatal .new; mv .new fenced", dir, harness.Program("stowage-faults")))
	start()
	i.System().AwaitOutput("137", "get", "pod", i.AgentOn(node), "-o=jsonpath={.status.containerStatuses[0]..exitCode}")
	i.restartAgent(node)
}

// life has a kill, or none, for each stage of a claim's life.
type life struct{ start, grow, snapshot, restore, forget, stop, remove kill }

func lives() []life {
	if !harness.Soaking() {
		return []life{{start: kill{"mountdevice", "staged"}, snapshot: kill{"snapshot create", "after"}, stop: kill{"unmount", "after"}}}
	}
	all := []life{
		{start: kill{"mountdevice", "staged"}, snapshot: kill{"snapshot create", "frozen"}},
		{start: kill{"mount", "recorded"}},
	}
	for _, at := range []string{"before", "after"} {
		all = append(all,
			life{kill{"provision", at}, kill{"expandvolume", at}, kill{"snapshot create", at}, kill{"provision", at}, kill{"snapshot rm", at}, kill{"unmount", at}, kill{"delete", at}},
			life{start: kill{"attach", at}, grow: kill{"expandfs", at}, stop: kill{"unmountdevice", at}},
			life{start: kill{"mountdevice", at}, stop: kill{"detach", at}},
			life{start: kill{"mount", at}, grow: kill{"stats", at}})
	}
	return all
}

// The pool has `attach: controller`, so that its claims go through every RPC.
func TestKillingTheAgentInAnRPCLosesAndLeaksNothing(t *testing.T) {
	i := newInstallation(t, "csi-kill")
	i.StartSnapshotController(t)
	i.install("--snapshot-classes")
	node, class := i.Nodes[0], i.Class("csi-fenced", "fenced.stowage", growingXFS)
	i.restartAgent(node) // so that it does not install its drivers again for five minutes
	defer node.Shell(t, "rm -f "+cluster.PluginDir+"/stowage~fenced/.real")

	i.Apply(cluster.Claim("bystander", "stowage-fenced-csi", "16Mi", ""))
	i.Run(pod{Name: "bystander", Node: node.Name, Volume: cluster.Claimed("bystander"),
		Container: `command: [sh, -ec, "while :; do echo x >>/data/beats; sync /data/beats; sleep 0.2; done"]`})
	for _, l := range lives() {
		i.killing(l.start, func() {
			i.Apply(cluster.Claim("data", class, "300Mi", ""), pod{Name: "app", Node: node.Name, Volume: cluster.Claimed("data")}.Manifest())
		})
		i.AwaitRunning("app")
		i.Exec("app", "echo precious >/data/file")
		i.killing(l.grow, func() { i.Resize("data", "400Mi") })
		i.Await("pvc/data", "{.status.capacity.storage}", "400Mi")
		i.killing(l.snapshot, func() { i.Apply(volumeSnapshot("monday", "source: {persistentVolumeClaimName: data}")) })
		i.Await("volumesnapshot/monday", "{.status.readyToUse}", "true")
		require.Len(t, i.snapshotsOn(node, "fenced"), 1)
		require.Equal(t, "precious", i.Exec("app", "echo later >/data/other; sync /data/other; cat /data/file"), "the source is whole, and thawed")
		i.killing(l.restore, func() {
			i.Apply(cluster.Claim("copy", class, "400Mi", fromSnapshot("monday")), pod{Name: "copy", Node: node.Name, Volume: cluster.Claimed("copy")}.Manifest())
		})
		i.AwaitRunning("copy")
		require.Equal(t, "precious", i.Exec("copy", "cat /data/*"))
		i.killing(l.forget, func() { i.StartDeleting("volumesnapshot/monday") })
		i.AwaitGone("volumesnapshot/monday")
		require.Empty(t, i.snapshotsOn(node, "fenced"))

		volumes := []string{i.Bound("data"), i.Bound("copy")}
		i.killing(l.stop, func() { i.StartDeleting("pod/app", "pod/copy") })
		i.Delete("pod/app", "pod/copy", "--ignore-not-found")
		i.killing(l.remove, func() { i.Delete("pvc/data", "pvc/copy") })
		for _, pv := range volumes {
			i.AwaitGone("pv/" + pv)
		}
		require.Equal(t, []string{i.Bound("bystander")}, i.stored(node, "fenced"))
	}

	i.Exec("bystander", `before=$(wc -l </data/beats); until [ $(wc -l </data/beats) -gt $before ]; do sleep 0.05; done`)
	require.Equal(t, "0", i.Get("pod/bystander", "{.status.containerStatuses[0].restartCount}"))
	i.Delete("pods,pvc", "--all")
	i.awaitNoVolumes("fenced")
	i.AwaitOutput("^$", "get", "volumeattachments", "-o=name")
	node.AwaitReleased(t, "fenced")
	require.Empty(t, sandbox.LoopDevices("stowage/fenced"))
	require.NotRegexp(t, "kubernetes.io[~/]csi", node.Shell(t, "cat /proc/self/mountinfo"))
}
