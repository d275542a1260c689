//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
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

// stranded makes storage with data in it, and the objects that an in-tree plugin left.
func (i installation) stranded(s simulated) {
	t := i.T
	ceph, gluster := servers.GetCeph(t), servers.GetGluster(t)
	ceph.Admin(t, `mkdir legacy; echo from rbd >legacy/file; mkfs.ext4 -q -d legacy legacy.img 16M; rbd import --no-progress legacy.img legacy`)
	gluster.Create(t, "legacy")
	portworx.Create(t, "legacy")
	for name, poolText := range map[string]string{"glusterfs": gluster.Pool(""), "portworx": installedPools["px"]} {
		d := i.Nodes[0].Install(t, "seed-"+name, strings.Replace(poolText, "tokenFile: token", "tokenFile: "+portworx.TokenFile, 1))
		d.OK("mount", "/run/seed", harness.Named("seed", "existing", "legacy"))
		i.Nodes[0].Shell(t, "echo from "+name+" >/run/seed/file; mkdir -m 700 /run/seed/private; install -m 600 /dev/null /run/seed/private/key")
		d.OK("unmount", "/run/seed")
	}
	i.Kubectl("create", "secret", "generic", "ceph-user", "--type=kubernetes.io/rbd", "--from-file=key="+ceph.KeyFile)
	i.Apply(`{apiVersion: v1, kind: Endpoints, metadata: {name: gluster}, subsets: [{addresses: [{ip: ` + harness.HostIP + `}], ports: [{port: 1}]}]}`)
	sources := map[string]string{
		"rbd":       "rbd: {monitors: ['" + harness.HostIP + ":6789'], image: legacy, user: kube, fsType: ext4, secretRef: {name: ceph-user}}",
		"glusterfs": "glusterfs: {endpoints: gluster, path: legacy}, mountOptions: [ro]",
		"portworx":  "portworxVolume: {volumeID: legacy}",
	}
	maps.Copy(sources, s.sources)
	for name, source := range sources {
		i.Apply(fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: old-%s, labels: {team: a}, annotations: {pv.kubernetes.io/provisioned-by: example.com/gone}},
  spec: {storageClassName: old, capacity: {storage: 16Mi}, accessModes: [ReadWriteOnce], persistentVolumeReclaimPolicy: Delete, %s}}`, name, source),
			cluster.Claim(name, "old", "16Mi", "volumeName: old-"+name))
		i.Bound(name)
	}
}

func TestStrandedVolumesAreAdoptedAndRestored(t *testing.T) {
	i := newInstallation(t, "stranded")
	simulated := i.simulate()
	i.stranded(simulated)
	stuck := []string{"flocker", "glusterfs", "photon", "quobyte", "rbd"}
	objects := func() string {
		return i.Kubectl("get", "pv,pvc", "-o=jsonpath={range .items[?(@.spec.storageClassName==\"old\")]}"+
			"{.metadata.name} {.metadata.labels} {.metadata.annotations.pv\\.kubernetes\\.io/provisioned-by} {.status.phase} {.spec.volumeName} {.spec.claimRef.name} "+
			"{.spec.persistentVolumeReclaimPolicy} {.spec.mountOptions} {.spec.rbd}{.spec.glusterfs}{.spec.portworxVolume}{.spec.quobyte}{.spec.photonPersistentDisk}{.spec.flocker}{.spec.flexVolume}{\"\\n\"}{end}")
	}
	original := objects()
	for _, name := range stuck {
		i.Apply(pod{Name: name, Node: "node1", Volume: cluster.Claimed(name), Spec: "securityContext: {fsGroup: 2000}"}.Manifest())
	}
	for _, name := range stuck {
		i.AwaitEvent(name, "no volume plugin matched")
	}

	dir := filepath.Join(sandbox.Dir(t), "saved")
	adopt := func(fault string, args ...string) (string, error) {
		cmd := i.Command(harness.Program("stowage-kube-faults"), append([]string{"adopt", "--dir", dir}, args...)...)
		cmd.Env = append(cmd.Env, "STOWAGE_FAULT="+fault)
		return harness.Try(cmd)
	}
	plan, err := adopt("")
	require.NoError(t, err)
	require.Regexp(t, `(?s)old-glusterfs +stranded/glusterfs .* loses ro; .*clientOptions\n.*backend: rbd.*Nothing has been changed`, plan)
	require.Regexp(t, `old-flocker .* relabelled`, plan)
	require.Regexp(t, `old-glusterfs .* cannot grow`, plan)
	require.Equal(t, original, objects())
	require.NoDirExists(t, dir)

	// The pools as the plan gives them, but for what this rig needs.
	var planned struct{ Pools map[string]string }
	text, err := adopt("", "-o=json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal([]byte(text), &planned))
	pools := maps.Clone(installedPools)
	for name, text := range planned.Pools {
		pools[name] = strings.NewReplacer("name: "+name+"\n", "", "keyFile: key", "keyFile: key\n  mapper: fuse",
			"backend: portworx", "backend: portworx\nsettings: {tokenFile: "+portworx.TokenFile+"}").Replace(simulated.fillIn(text))
	}
	_, err = harness.Try(i.Command("sh", "-ec", regexp.MustCompile(`#   (kubectl .*)`).FindStringSubmatch(plan)[1]))
	require.NoError(t, err)
	i.apply(pools)
	i.AwaitAgents()

	steps := []string{"saved", "retained", "volume-created", "claim-deleted", "claim-moved"}
	for _, step := range steps {
		_, err := adopt("kill:adopt-"+step, "--apply")
		require.ErrorContains(t, err, "killed", step)
	}
	_, err = adopt("", "--apply")
	require.NoError(t, err)
	// Only now: the kubelet would have waited two minutes for Portworx's CSI driver.
	i.Apply(pod{Name: "portworx", Node: "node1", Volume: cluster.Claimed("portworx")}.Manifest())
	for _, name := range append(stuck, "portworx") {
		i.AwaitRunning(name)
		require.Equal(t, "from "+name, i.Exec(name, "cat /data/file"))
		require.Equal(t, "old-"+name+".stowage", i.Bound(name))
		require.Equal(t, "Retain a", i.Get("pv/old-"+name+".stowage", "{.spec.persistentVolumeReclaimPolicy} {.metadata.labels.team}"))
		i.AwaitGone("pv/old-" + name)
	}

	require.Equal(t, "0:0 755\n0:0 700\n0:0 600", i.Exec("glusterfs", "stat -c '%u:%g %a' /data /data/private /data/private/key"))
	require.Equal(t, "0:2000 664", i.Exec("rbd", "stat -c '%u:%g %a' /data/file"), "as under the in-tree plugin")

	require.Equal(t, "0:0 644", i.Exec("quobyte", "stat -c '%u:%g %a' /data/file"))
	require.Equal(t, []int{1, 1}, []int{simulated.photon.Plugged(), simulated.flocker.Leases()})
	// Only the first node has a Portworx server.
	portworxPool := i.Get("pv/old-portworx.stowage", "{.metadata.labels.stowage/pool}")
	i.System().AwaitOutput("^node1_", "get", "lease/stowage-"+portworxPool, "-o=jsonpath={.spec.holderIdentity}")

	refusal, err := adopt("", "--undo")
	require.Error(t, err)
	require.Contains(t, refusal, "pod stranded/rbd is running on it")
	i.Delete("pods", "--all")
	for name := range planned.Pools {
		i.Nodes[0].AwaitReleased(t, name)
	}
	require.Zero(t, simulated.photon.Plugged()+simulated.flocker.Leases())
	for _, step := range steps[1:] {
		_, err := adopt("kill:adopt-"+step, "--undo")
		require.ErrorContains(t, err, "killed", step)
	}
	_, err = adopt("", "--undo")
	require.NoError(t, err)
	require.Equal(t, original, objects())
	require.Contains(t, servers.GetCeph(t).Admin(t, "rbd ls"), "legacy")
	i.install()
}
