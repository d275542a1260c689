//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

// shellDriver is what somebody else might have written. It notes its caller and
// its arguments, and says whatever is in the file "reply" if there is one.
const shellDriver = `#!/bin/sh
cd %s
echo "$PPID $*" >>calls
case $1 in
init) echo '{"status": "Success", "capabilities": {"attach": false}}'; exit ;;
provision | delete) [ ! -e reply ] || exec sh reply ;;
esac
name=$(echo "$*" | sed -n 's/.*pvOrVolumeName":"\([^"]*\).*/\1/p')
case $1 in
provision) mkdir -p "volumes/$name" ;;
delete) rm -rf "volumes/$name" ;;
mount) mount --bind "volumes/$name" "$2" ;;
unmount) umount "$2" ;;
*) echo '{"status": "Not supported"}'; exit 1 ;;
esac
echo '{"status": "Success"}'
`

func TestAThirdPartyDriverThroughTheUpstreamFlags(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "third-party")
	node, files := i.Nodes[0], harness.NewDriver(t, "")
	script := files.WriteFile("driver", fmt.Sprintf(shellDriver, files.Dir))
	node.Shell(t, "cd "+cluster.PluginDir+"; mkdir .new; cp "+script+" .new/shell; mv .new acme~shell")
	start := func() *harness.Daemon {
		return i.standalone(node, "-provisioner=acme.example/shell", "-execCommand", script, "-flexDriver=acme/shell", "-master=https://"+harness.HostIP, "-v=2")
	}
	callsTo := func(verb string) (callers, arguments []string) {
		for line := range strings.Lines(harness.Run(t, "cat", files.Path("calls"))) {
			if caller, argument, ok := strings.Cut(strings.TrimSpace(line), " "+verb+" "); ok {
				callers, arguments = append(callers, caller), append(arguments, argument)
			}
		}
		return callers, arguments
	}
	leader := start()
	i.AwaitOutput("node1_", "get", "lease/acme.example-shell", "--namespace=default", "-o=jsonpath={.spec.holderIdentity}")
	standby := start()
	defer standby.Kill(t)

	class := i.Class("acme", "acme.example/shell", "parameters: {tier: gold, requestGiB: '7'}")
	i.Apply(cluster.Claim("data", class, "1500k", "accessModes: [ReadWriteMany]"))
	pv := i.Bound("data")
	require.Equal(t, "pvc-"+i.Get("pvc/data", "{.metadata.uid}"), pv)
	_, arguments := callsTo("provision")
	require.JSONEq(t, `{"kubernetes.io/pvOrVolumeName": "`+pv+`", "requestBytes": "1500000", "requestMiB": "2", "requestGiB": "7", "tier": "gold"}`, arguments[0])
	require.Equal(t, `1500k ["ReadWriteMany"] {"driver":"acme/shell"} flex-dynamic-provisioner`,
		i.Get("pv/"+pv, `{.spec.capacity.storage} {.spec.accessModes} {.spec.flexVolume} {.metadata.annotations.kubernetes\.io/createdby}`))
	i.Run(pod{Name: "app", Node: node.Name, Volume: cluster.Claimed("data")})
	i.Exec("app", "touch /data/file")
	require.FileExists(t, files.Path("volumes", pv, "file"))

	// It fails, in two ways, and then recovers.
	files.WriteFile("reply", "echo Segmentation fault >&2; exit 139")
	i.Delete("pod/app", "pvc/data")
	i.AwaitEvent(pv, "delete failed: exit status 139, .*Segmentation fault")
	files.WriteFile("reply", `echo '{"status": "Failure", "message": "the array is offline"}'`)
	i.Apply(cluster.Claim("zoned", class, "1Mi", ""))
	i.AwaitEvent("zoned", "provision failed: the array is offline")
	files.WriteFile("reply", `echo '{"status": "Success", "volume": {"size": 1073741824, "topology": {"topology.kubernetes.io/zone": "b"}}}'`)
	require.Equal(t, `1Gi b [{"key":"topology.kubernetes.io/zone","operator":"In","values":["b"]}]`,
		i.Get("pv/"+i.Bound("zoned"), `{.spec.capacity.storage} {.metadata.labels.topology\.kubernetes\.io/zone} {.spec.nodeAffinity..matchExpressions}`))
	i.AwaitGone("pv/" + pv)
	require.NoError(t, os.Remove(files.Path("reply")))
	provisioners, _ := callsTo("provision")
	deleters, arguments := callsTo("delete")
	require.JSONEq(t, `{"kubernetes.io/pvOrVolumeName": "`+pv+`"}`, arguments[0])
	require.Subset(t, provisioners[:1], append(provisioners, deleters...), "only the leader calls the driver")

	// The standby takes over, and deletes a PV as the old provisioner left it.
	leader.Signal(t, unix.SIGTERM)
	files.WriteFile("volumes/pvc-old/file", "")
	i.Apply(`{apiVersion: v1, kind: PersistentVolume,
  metadata: {name: pvc-old, annotations: {Provisioner_Id: "", kubernetes.io/createdby: flex-dynamic-provisioner, pv.kubernetes.io/provisioned-by: acme.example/shell}},
  spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], persistentVolumeReclaimPolicy: Delete, storageClassName: acme,
    flexVolume: {driver: acme/shell}, claimRef: {namespace: third-party, name: old, uid: 0b8e6c1a-7d52-4f39-a6c4-91e2d3f5b780}}}`)
	i.AwaitGone("pv/pvc-old")
	require.NoDirExists(t, files.Path("volumes/pvc-old"))
	deleters, _ = callsTo("delete")
	require.NotEqual(t, provisioners[0], deleters[len(deleters)-1])
}
