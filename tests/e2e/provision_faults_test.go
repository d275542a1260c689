//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

func TestANodeWhoseNameIsNotItsHostnameLabel(t *testing.T) {
	i := newInstallation(t, "relabelled")
	node := i.Nodes[1]
	relabel := func(hostname string) {
		i.Kubectl("label", "--overwrite", "node", node.Name, "kubernetes.io/hostname="+hostname)
	}
	relabel("alias")
	i.Apply(cluster.Claim("data", i.Class("on-alias", "stowage-local", cluster.OnlyOn("alias")), "8Mi", ""))
	i.Run(pod{Name: "app", Volume: cluster.Claimed("data")})
	pv := i.Bound("data")
	require.Equal(t, "alias", i.Get("pv/"+pv, "{.spec.nodeAffinity..values[0]}"))
	require.Equal(t, []string{pv}, i.stored(node, "local"))

	i.Delete("pod/app", "pvc/data")
	i.AwaitGone("pv/" + pv)
	require.Empty(t, i.stored(node, "local"))
	relabel(node.Name)
	i.System().Delete("pod/" + i.AgentOn(node)) // or its free space would carry the alias for a minute
	i.AwaitAgents()
}

func TestAnErrorFromTheAPIMakesNoVolume(t *testing.T) {
	i := newInstallation(t, "forbidden")
	require.Equal(t, `["nodes"]`, i.Get("clusterrole/stowage", "{.rules[2].resources}"))
	i.Kubectl("patch", "clusterrole/stowage", "--type=json", `--patch=[{"op": "remove", "path": "/rules/2"}]`)
	i.Apply(cluster.Claim("data", "stowage-local", "8Mi", ""))
	i.Kubectl("annotate", "pvc/data", "volume.kubernetes.io/selected-node=node1")
	i.AwaitEvent("data", "looking up this node: .* forbidden")
	require.Empty(t, i.stored(i.Nodes[0], "local"))

	i.install()
	require.Equal(t, []string{i.Bound("data")}, i.stored(i.Nodes[0], "local"))
}

func TestAVolumeWhoseNodeIsGoneIsNotCalledDeleted(t *testing.T) {
	i := newInstallation(t, "departed")
	node, class := i.Nodes[1], i.Class("on-node2", "stowage-local", cluster.OnlyOn("node2"))
	i.Apply(cluster.Claim("waits", class, "8Mi", ""), cluster.Claim("forgotten", class, "8Mi", ""))
	waits, forgotten := i.Bound("waits"), i.Bound("forgotten")
	agent := i.AgentOn(node)
	node.PowerOff(t)
	i.Delete("node/" + node.Name)
	i.System().Delete("pod/"+agent, "--force", "--ignore-not-found")
	i.Delete("pvc", "--all")

	// The other node's agent has seen both released once it has served a later claim.
	i.Await("pv/"+waits, "{.status.phase}", "Released")
	i.Await("pv/"+forgotten, "{.status.phase}", "Released")
	i.Apply(cluster.Claim("later", i.Class("on-node1", "stowage-local", cluster.OnlyOn("node1")), "8Mi", ""))
	later := i.Bound("later")
	i.Delete("pvc/later")
	i.AwaitGone("pv/" + later)

	results, err := i.volumes("destroy", waits)
	require.Error(t, err)
	require.Contains(t, results[0]["error"], "has left the cluster")

	i.Kubectl("create", "serviceaccount", "blind")
	i.Kubectl("create", "clusterrole", "blind", "--verb=*", "--resource=pv,pvc")
	i.Kubectl("create", "clusterrolebinding", "blind", "--clusterrole=blind", "--serviceaccount=departed:blind")
	results, err = i.volumes("destroy", "--force", waits, "--kubeconfig", i.KubeconfigOf("blind"))
	require.Error(t, err)
	require.Contains(t, results[0]["error"], "cannot tell whether its node node2 is there")

	results, err = i.volumes("destroy", "--force", forgotten)
	require.NoError(t, err)
	require.Equal(t, "forgotten", results[0]["outcome"])
	require.Equal(t, "Released", i.Get("pv/"+waits, "{.status.phase}"))

	// The node comes back without the disk of one pool. The agent says so, and serves the others.
	node.Boot(t)
	node.AwaitReady(t)
	i.AwaitAgents()
	i.AwaitEvent(node.Name, `the data of pool "small" is not in /var/lib/small/small`)
	require.NoDirExists(t, node.Path("/var/lib/small/small"))
	mountSmallPool(t, node, 1)
	node.Driver(t, "small").Text("install", "--new-storage")
	i.AwaitGone("pv/" + waits)
	require.Equal(t, []string{forgotten}, i.stored(node, "local"))
	i.AwaitEvent(node.Name, "volume "+forgotten+", made for claim departed/forgotten, has no PersistentVolume")
	i.AwaitOutput(`stowage_pool_orphaned_volumes{pool="local"} 1`, i.MetricsOf(node)...)
}

// standalone starts `stowage-kube provisioner` on a node.
func (i installation) standalone(node *cluster.Node, flags ...string) *harness.Daemon {
	return node.Daemon(i.T, append([]string{harness.Program("stowage-kube"), "provisioner", "-kubeconfig", i.Kubeconfig}, flags...)...)
}

func TestFiftyClaimsAndTwoProvisionersMakeFiftyVolumes(t *testing.T) {
	i := newInstallation(t, "crowd")
	node := i.Nodes[0]
	second := i.standalone(node, "-provisioner=stowage-local", "-flexDriver=stowage/local", "-execCommand="+cluster.PluginDir+"/stowage~local/local")
	defer second.Kill(t)
	class := i.Class("anywhere", "stowage-local", "")
	var claims []string
	for n := range 50 {
		claims = append(claims, cluster.Claim(fmt.Sprint("c", n), class, "4Mi", ""))
	}
	i.Apply(claims...)
	i.AwaitOutput("^(Bound ?){50}$", "get", "pvc", "-o=jsonpath={.items[*].status.phase}")
	names := strings.Fields(i.Get("pvc", "{.items[*].spec.volumeName}"))
	require.ElementsMatch(t, names, append(i.stored(node, "local"), i.stored(i.Nodes[1], "local")...))

	i.StartDeleting("pvc", "--all")
	i.AwaitOutput("^$", "get", "pv", `-o=jsonpath={.items[?(@.spec.claimRef.namespace=="crowd")].metadata.name}`)
	require.Empty(t, append(i.stored(node, "local"), i.stored(i.Nodes[1], "local")...))
}

func TestAKillBetweenTheVolumeAndItsPV(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "killed")
	node := i.Nodes[0]
	driver := node.Install(t, "killed", imagePool)
	executable := driver.Argv[len(driver.Argv)-1]
	scratch := harness.NewDriver(t, "")
	fatal := scratch.WriteFile("fatal", "#!/bin/sh\n"+executable+` "$@"; [ "$1" != provision ] || { kill -9 $PPID; : >`+scratch.Path("killed")+"; }")
	flags := []string{"-provisioner=example.com/killed", "-flexDriver=stowage/killed"}
	class := i.Class("killed", "example.com/killed", "")
	killWhileProvisioning := func(claim string) {
		i.standalone(node, append(flags, "-execCommand="+fatal)...)
		i.Apply(cluster.Claim(claim, class, "8Mi", ""))
		harness.Await(t, func() error { _, err := node.Try("rm " + scratch.Path("killed")); return err })
		require.Empty(t, i.Get("pvc/"+claim, "{.spec.volumeName}"))
	}
	killWhileProvisioning("abandoned")
	orphan := driver.Names()[0]
	i.Delete("pvc/abandoned")
	killWhileProvisioning("resumed")
	require.Len(t, driver.Names(), 2)

	defer i.standalone(node, append(flags, "-execCommand="+executable)...).Kill(t)
	resumed := i.Bound("resumed")
	require.ElementsMatch(t, []string{orphan, resumed}, driver.Names())
	i.AwaitEvent(node.Name, "volume "+orphan+", made for claim killed/abandoned")
	require.NotContains(t, i.Kubectl("get", "events", "--all-namespaces", "--field-selector=reason=OrphanedVolume"), resumed)
}
