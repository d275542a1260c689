//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/install/manifests"
	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

// The pool "small" has 100 MiB on the first node, and 400 on the second.
var installedPools = map[string]string{
	"local":  imagePool,
	"small":  imagePool + "root: /var/lib/small",
	"fenced": imagePool + "attach: controller\ncsi: true",
	"dual":   imagePool + "csi: true",
}

var (
	installing sync.Once
	portworx   *servers.Openstorage
)

// installation is a namespace in a cluster that has the image and the manifests.
type installation struct{ cluster.Namespace }

func newInstallation(t testing.TB, namespace string) installation {
	c := cluster.Get(t)
	i := installation{c.Namespace(t, namespace)}
	installing.Do(func() {
		for n, node := range c.Nodes {
			node.Import(t, harness.Program("stowage.tar"))
			mountSmallPool(t, node, n)
		}
		// A real Portworx has a server on every node. Here pods use it only on the first.
		portworx = servers.NewOpenstorage(t, c.Nodes[0].Enter()...)
		ceph := servers.GetCeph(t)
		installedPools["px"] = "backend: portworx\nsettings: {endpoint: " + c.Nodes[0].IP + ", tokenFile: token}"
		installedPools["ceph"] = ceph.Pool("mapper: fuse, keyFile: key") + "\ncsi: true"
		installedPools["gluster"] = servers.GetGluster(t).Pool("volume: gv0") + "\ncsi: true"
		i.Kubectl("create", "namespace", "stowage")
		i.System().Kubectl("create", "secret", "generic", "stowage-px", "--from-file=token="+portworx.TokenFile)
		i.System().Kubectl("create", "secret", "generic", "stowage-ceph", "--from-file=key="+ceph.KeyFile)
		i.install()
	})
	t.Cleanup(func() {
		if t.Failed() {
			i.LogAgents()
			return
		}
		i.Delete("statefulsets,pods,pvc", "--all")
	})
	return i
}

func mountSmallPool(t testing.TB, node *cluster.Node, index int) {
	node.Shell(t, fmt.Sprintf("mkdir -p /var/lib/small; mount -t tmpfs -o size=%dm tmpfs /var/lib/small", 100+300*index))
}

// apply applies the manifests for the pools.
func (i installation) apply(pools map[string]string, flags ...string) {
	i.T.Helper()
	dir := sandbox.Dir(i.T)
	var files []string
	for name, text := range pools {
		file := filepath.Join(dir, name+".yaml")
		require.NoError(i.T, os.WriteFile(file, []byte("name: "+name+"\n"+text), 0o644))
		files = append(files, "--pool="+file)
	}
	slices.Sort(files)
	i.System().Apply(harness.Run(i.T, slices.Concat([]string{harness.Program("stowage-kube"), "manifests"}, files, flags)...))
}

func (i installation) install(flags ...string) {
	i.T.Helper()
	i.apply(installedPools, flags...)
	i.AwaitAgents()
}

// stored lists the volumes of a pool on a node that were made for this namespace.
func (i installation) stored(node *cluster.Node, pool string) (names []string) {
	i.T.Helper()
	for _, v := range node.Driver(i.T, pool).Volumes() {
		if strings.HasPrefix(v.Claim, i.Name+"/") {
			names = append(names, v.Name)
		}
	}
	return names
}

// volumes runs `kubectl stowage volumes`, and returns its JSON, even if it failed.
func (i installation) volumes(args ...string) (rows []map[string]any, err error) {
	i.T.Helper()
	output, err := i.Cluster.Try("", append([]string{"stowage", "volumes"}, append(args, "-o", "json")...)...)
	require.NoError(i.T, json.Unmarshal([]byte(output), &rows), "%v", err)
	return rows, err
}

func TestAnUpgradeDisturbsNoPodAndTheDaemonSetIsNotNeededToMount(t *testing.T) {
	i := newInstallation(t, "upgrade")
	node := i.Nodes[0]
	installed := node.Path(cluster.PluginDir + "/stowage~local/local")
	harness.Run(t, "cmp", installed, harness.Program("stowage-lite"))

	class := i.Class("upgrade-xfs", "stowage-local", "parameters: {fsType: xfs}, allowVolumeExpansion: true, volumeBindingMode: WaitForFirstConsumer")
	i.Apply(cluster.Claim("data", class, "300Mi", ""))
	i.Run(pod{Name: "writer", Node: node.Name, Volume: cluster.Claimed("data"),
		Container: `command: [sh, -ec, "while :; do echo x >>/data/beats; sync /data/beats; sleep 0.05; done"]`})

	// The driver on the node is another version, and the pool changes too.
	node.Shell(t, harness.Program("stowage-faults")+" install")
	i.System().Kubectl("create", "secret", "generic", "stowage-local", "--from-literal=key=opaque")
	node.Shell(t, "ctr -n k8s.io images tag docker.io/library/stowage:dev docker.io/library/stowage:next")
	i.Nodes[1].Shell(t, "ctr -n k8s.io images tag docker.io/library/stowage:dev docker.io/library/stowage:next")
	installedPools["local"] += "timeout: 3m\n"
	i.install("--image=stowage:next", "--plugin-dir="+cluster.PluginDir)

	harness.Run(t, "cmp", installed, harness.Program("stowage-lite"))
	require.Contains(t, node.Shell(t, "cat "+cluster.PluginDir+"/stowage~local/pool.yaml"), "timeout: 3m")
	require.Equal(t, "600\nopaque", node.Shell(t, "cd /var/lib/stowage/local/credentials; stat -c %a key; cat key"))
	i.Exec("writer", `before=$(wc -l </data/beats); until [ $(wc -l </data/beats) -gt $before ]; do sleep 0.05; done`)
	require.Equal(t, "0", i.Get("pod/writer", "{.status.containerStatuses[0].restartCount}"))

	i.System().Delete("daemonset/stowage", "--cascade=foreground")
	i.Resize("data", "600Mi")
	i.Await("pvc/data", "{.status.capacity.storage}", "600Mi")
	i.Delete("pod/writer")
	node.AwaitReleased(t, "local")
	i.Run(pod{Name: "reader", Volume: cluster.Claimed("data")})
	require.Equal(t, "x", i.Exec("reader", "head -n 1 /data/beats"))
	require.Greater(t, i.MebibytesIn("reader"), 500)

	// What a killed call leaves meanwhile, the next agent collects.
	_, err := node.Try("STOWAGE_FAULT=kill:staged " + harness.Program("stowage-faults") + ` --pool fenced mount /run/m '{"name": "cut", "size": "4Mi"}'`)
	require.Error(t, err)
	require.NotEmpty(t, sandbox.LoopDevices("stowage/fenced"))
	i.install()
	node.AwaitReleased(t, "fenced")
	require.Empty(t, sandbox.LoopDevices("stowage/fenced"))
	require.Len(t, node.Driver(t, "local").Describe(i.Bound("data")).Mounts, 1, "gc in a container sees the kubelet's mounts")
}

func TestAPoolThatTheControllerAttachesIsBarredInline(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "admission")
	create := func(pool string) error {
		_, err := i.Try(pod{Name: "app", Volume: "flexVolume: {driver: stowage/" + pool + "}"}.Manifest(), "create", "--dry-run=server", "--filename=-")
		return err
	}
	require.ErrorContains(t, create("fenced"), "cannot be used inline")
	require.NoError(t, create("local"))
}

func TestTheAgentHasOnlyTheRightsItNeeds(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "rights")
	for _, right := range []string{"get secrets", "create pods", "list nodes", "update nodes", "delete pvc", "create storageclasses", "delete leases"} {
		answer, _ := i.System().Try("", append([]string{"auth", "can-i", "--as=system:serviceaccount:stowage:stowage"}, strings.Fields(right)...)...)
		require.Equal(t, "no", answer, right)
	}
}

func TestTheAgentTakesNoHostPortAndWorksThoughItsOwnIsTaken(t *testing.T) {
	i := newInstallation(t, "ports")
	node := i.Nodes[0]
	i.System().Delete("daemonset/stowage", "--cascade=foreground")
	// 9808 is the port of a CSI driver's liveness probe.
	i.Run(pod{Name: "neighbour", Node: node.Name, Volume: "emptyDir: {}", Spec: "hostNetwork: true",
		Container: fmt.Sprintf(`ports: [{containerPort: 9808}, {containerPort: %[1]d}], command: [httpd, -f, -p, "%[1]d"]`, manifests.DefaultPort)})
	i.install()
	i.AwaitEvent(node.Name, "metrics are not served: .* address already in use")
	i.Apply(cluster.Claim("data", "stowage-local", "8Mi", ""))
	i.Run(pod{Name: "app", Node: node.Name, Volume: cluster.Claimed("data")})
	require.Equal(t, "Running", i.Get("pod/neighbour", "{.status.phase}{.metadata.deletionTimestamp}"))

	i.Delete("pod/neighbour")
	i.AwaitOutput("stowage_api_reachable 1", i.MetricsOf(node)...)
}
