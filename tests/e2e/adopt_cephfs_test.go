//go:build e2e

package e2e

import (
	"encoding/json"
	"maps"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

func TestAnInTreeCephFSVolumeIsAdoptedAndItsPodsReadTheOldData(t *testing.T) {
	i := newInstallation(t, "old-cephfs")
	ceph := servers.GetCephFS(t)
	ceph.Files(t, "mkdir -p apps/shop; cd apps/shop; printf 'old data' >file; chown -R 0:2000 .; chmod 770 .; chmod 640 file")
	i.Kubectl("create", "secret", "generic", "ceph-shop", "--from-literal=key="+ceph.AddUser(t, "shop", "/apps/shop", "rw"))
	i.Apply(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: old-cephfs},
  spec: {storageClassName: in-tree, capacity: {storage: 1Gi}, accessModes: [ReadWriteMany],
    cephfs: {monitors: ['`+harness.HostIP+`:6789'], path: /apps/shop, user: shop, secretRef: {name: ceph-shop}}}}`,
		cluster.Claim("old", "in-tree", "1Gi", "accessModes: [ReadWriteMany], volumeName: old-cephfs"))
	i.Bound("old")
	// Only a supplementary group lets these pods in.
	user := func(name, node, claim string) pod {
		return pod{Name: name, Node: node, Volume: cluster.Claimed(claim), Spec: "securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 2000}"}
	}
	i.Apply(user("stuck", "node1", "old").Manifest())
	i.AwaitEvent("stuck", "no volume plugin matched")

	dir := filepath.Join(sandbox.Dir(t), "saved")
	adopt := func(flag string) string {
		output, err := harness.Try(i.Command(harness.Program("stowage-kube"), "adopt", "--dir", dir, flag, "old-cephfs"))
		require.NoError(t, err)
		return output
	}
	var plan struct{ Pools map[string]string }
	require.NoError(t, json.Unmarshal([]byte(adopt("-o=json")), &plan))
	require.Len(t, plan.Pools, 1)
	pools := maps.Clone(installedPools)
	pools["files"] = ceph.Pool("files", "path: /, mounter: fuse")
	var adopted string
	for name, text := range plan.Pools {
		// The nodes' kernel may lack the CephFS client.
		adopted, pools[name] = name, strings.NewReplacer("name: "+name+"\n", "", "keyFile: key", "keyFile: key\n  mounter: fuse").Replace(text)
		_, err := harness.Try(i.Command("sh", "-ec", regexp.MustCompile(`#   (kubectl .*)`).FindStringSubmatch(text)[1]))
		require.NoError(t, err)
	}
	i.apply(pools)
	i.AwaitAgents()

	adopt("--apply")
	require.Equal(t, "old-cephfs.stowage", i.Bound("old"))
	i.Apply(cluster.Claim("new", i.Class("cephfs-private", "stowage-files", "parameters: {mode: '0770'}"), "16Mi", "accessModes: [ReadWriteMany]"))
	i.Run(user("second", "node2", "old"), user("new", "node1", "new"))
	i.AwaitRunning("stuck")
	require.Equal(t, "old data 0:2000 640", i.Exec("stuck", "cat /data/file; stat -c ' %u:%g %a' /data/file"))
	i.Exec("second", "echo from node2 >/data/more")
	require.Equal(t, "from node2", i.Exec("stuck", "cat /data/more"))

	i.Exec("new", "echo written >/data/file")
	require.Equal(t, 16, i.MebibytesIn("new"))

	provisioned := i.Bound("new")
	i.Delete("pods,pvc", "--all")
	i.AwaitGone("pv/" + provisioned)
	i.Delete("pv/old-cephfs.stowage")
	for _, node := range i.Nodes {
		node.AwaitReleased(t, adopted)
		node.AwaitReleased(t, "files")
	}
	require.Equal(t, "apps/shop/file\napps/shop/more", ceph.Files(t, "find apps/shop files/volumes files/subvolumes -mindepth 1 | sort"))
	i.install()
}
