//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
)

const growingXFS = "parameters: {csi.storage.k8s.io/fstype: xfs}, allowVolumeExpansion: true, volumeBindingMode: WaitForFirstConsumer"

func volumeSnapshot(name, spec string) string {
	return fmt.Sprintf("{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: %s}, spec: {%s}}", name, spec)
}

func fromSnapshot(name string) string {
	return "dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: " + name + "}"
}

// snapshotsOn returns the lines of a pool's snapshot ls that are about this namespace.
func (i installation) snapshotsOn(node *cluster.Node, pool string) (lines []string) {
	for line := range strings.Lines(node.Driver(i.T, pool).Text("snapshot", "ls")) {
		if strings.HasPrefix(line, i.Name+".") {
			lines = append(lines, line)
		}
	}
	return lines
}

// awaitNoVolumes returns once the namespace's claims have no PVs, and requires that the pool has nothing of theirs.
func (i installation) awaitNoVolumes(pool string) {
	i.T.Helper()
	i.AwaitOutput("^$", "get", "pv", `-o=jsonpath={.items[?(@.spec.claimRef.namespace=="`+i.Name+`")].metadata.name}`)
	for _, node := range i.Nodes {
		require.Empty(i.T, i.stored(node, pool))
	}
}

func TestACSIClaimHasItsMountOptionsAndGrows(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "csi-claim")
	class := i.Class("csi-noatime", "dual.stowage", growingXFS+", mountOptions: [noatime]")
	i.Apply(cluster.Claim("data", class, "300Mi", "accessModes: [ReadWriteOncePod]"),
		cluster.Claim("refused", i.Class("csi-suid", "dual.stowage", "mountOptions: [suid]"), "8Mi", ""))
	i.Run(pod{Name: "app", Volume: cluster.Claimed("data"), Spec: "securityContext: {runAsUser: 1000, fsGroup: 2000}"})
	require.Regexp(t, " xfs rw,.*noatime", i.Exec("app", "echo hello >/data/file; grep ' /data ' /proc/mounts"))
	pv := i.Bound("data")
	require.Equal(t, "dual.stowage "+pv, i.Get("pv/"+pv, "{.spec.csi.driver} {.spec.csi.volumeHandle}"))
	i.AwaitEvent("refused", "suid")

	// A growth that cannot be met leaves the PV as it is, and can be taken back.
	i.Resize("data", "15Ti")
	i.Await("pvc/data", "{.status.allocatedResourceStatuses.storage}", "ControllerResizeInfeasible")
	require.Equal(t, "300Mi", i.Get("pv/"+pv, "{.spec.capacity.storage}"))
	i.Resize("data", "600Mi")
	i.Await("pvc/data", "{.status.capacity.storage} {.status.allocatedResources.storage}{.status.conditions}", "600Mi 600Mi")
	require.Greater(t, i.MebibytesIn("app"), 500)
	require.Equal(t, "hello", i.Exec("app", "cat /data/file"))

	described, err := i.volumes("describe", pv)
	require.NoError(t, err)
	require.Equal(t, "dual", described[0]["pool"])
	i.Delete("pods,pvc", "--all")
	i.awaitNoVolumes("dual")
}

func TestABlockClaimIsADeviceThatKeepsItsBytes(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "csi-block")
	run := func(name string) {
		manifest := pod{Name: name, Volume: cluster.Claimed("data")}.Manifest()
		i.Apply(strings.NewReplacer("volumeMounts", "volumeDevices", "mountPath: /data", "devicePath: /dev/data").Replace(manifest))
		i.AwaitRunning(name)
	}
	i.Apply(cluster.Claim("data", "stowage-dual-csi", "8Mi", "volumeMode: Block"), cluster.Claim("flex", i.Class("flex-block", "stowage-dual", ""), "8Mi", "volumeMode: Block"))
	run("writer")
	require.Equal(t, "0", i.Exec("writer", `tr -d '\0' </dev/data | wc -c; echo hello | dd of=/dev/data conv=fsync 2>/dev/null`), "it has no filesystem")
	i.Resize("data", "16Mi")
	i.Await("pvc/data", "{.status.capacity.storage}", "16Mi")
	require.Equal(t, fmt.Sprint(16<<20), i.Exec("writer", "wc -c </dev/data"))
	i.Delete("pod/writer")
	run("reader")
	require.Equal(t, "hello", i.Exec("reader", "head -c 5 /dev/data"))
	i.AwaitEvent("flex", "a FlexVolume cannot be a block device")
	i.Delete("pods,pvc", "--all")
	i.awaitNoVolumes("dual")
}

func TestAVolumeSnapshotIsRestoredOnItsNode(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "csi-snapshot")
	i.StartSnapshotController(t)
	node := i.Nodes[1]
	i.Apply("{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: kept}, driver: dual.stowage, deletionPolicy: Retain}",
		cluster.Claim("data", "stowage-dual-csi", "16Mi", ""))
	i.Run(pod{Name: "writer", Node: node.Name, Volume: cluster.Claimed("data")})
	i.Exec("writer", "echo monday >/data/file")
	i.Apply(volumeSnapshot("monday", "volumeSnapshotClassName: kept, source: {persistentVolumeClaimName: data}"))
	i.Await("volumesnapshot/monday", "{.status.readyToUse} {.status.restoreSize}", "true 16Mi")
	i.Exec("writer", "echo tuesday >/data/file")

	i.Apply(cluster.Claim("restored", "stowage-dual-csi", "32Mi", fromSnapshot("monday")),
		cluster.Claim("clone", "stowage-dual-csi", "16Mi", "dataSource: {kind: PersistentVolumeClaim, name: data}"))
	i.Run(pod{Name: "restored", Volume: cluster.Claimed("restored"), Spec: cluster.PrefersFirst}, pod{Name: "clone", Volume: cluster.Claimed("clone")})
	require.Equal(t, node.Name, i.Get("pod/restored", "{.spec.nodeName}"))
	require.Equal(t, "monday tuesday", i.Exec("restored", "cat /data/file")+" "+i.Exec("clone", "cat /data/file"))

	// A retained snapshot is taken up again by its handle alone, and then deleted.
	content := "volumesnapshotcontent/" + i.Get("volumesnapshot/monday", "{.status.boundVolumeSnapshotContentName}")
	handle := i.Get(content, "{.status.snapshotHandle}")
	i.Delete("volumesnapshot/monday")
	i.Delete(content)
	require.Len(t, i.snapshotsOn(node, "dual"), 1)
	i.Apply(fmt.Sprintf(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotContent, metadata: {name: found}, spec: {driver: dual.stowage,
  deletionPolicy: Delete, source: {snapshotHandle: %s}, volumeSnapshotRef: {namespace: %s, name: found}}}`, handle, i.Name),
		volumeSnapshot("found", "source: {volumeSnapshotContentName: found}"))
	i.Await("volumesnapshot/found", "{.status.readyToUse}", "true")
	i.Delete("volumesnapshot/found")
	i.AwaitGone("volumesnapshotcontent/found")
	require.Empty(t, i.snapshotsOn(node, "dual"))
	i.Delete("pods,pvc", "--all")
	i.awaitNoVolumes("dual")
}

func TestDoctorFindsASnapshotControllerThatIsNotDistributed(t *testing.T) {
	t.Parallel()
	i := newInstallation(t, "csi-doctor")
	i.StartSnapshotController(t)
	diagnose := func() string {
		output, _ := i.Stowage("doctor", "--pool=dual", "--node=node1") // other tests' volumes come and go meanwhile
		return output
	}
	controller := `{apiVersion: apps/v1, kind: Deployment, metadata: {name: snapshots}, spec: {replicas: 0, selector: {matchLabels: {a: b}},
  template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: "registry.example/snapshot-controller:v8", args: [%s]}]}}}}`
	i.Apply(fmt.Sprintf(controller, "--enable-distributed-snapshotting=false"))
	require.Contains(t, diagnose(), "csi-doctor/snapshots: the snapshot controller is not in distributed mode")

	// This is the content that such a controller makes.
	i.Apply(fmt.Sprintf(controller, "--enable-distributed-snapshotting"), cluster.Claim("data", i.Class("csi-at-once", "dual.stowage", ""), "8Mi", ""))
	i.Apply(fmt.Sprintf(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotContent, metadata: {name: nowhere}, spec: {driver: dual.stowage,
  deletionPolicy: Delete, source: {volumeHandle: %s}, volumeSnapshotRef: {namespace: %s, name: nowhere, uid: made-by-hand}}}`, i.Bound("data"), i.Name))
	i.AwaitOutput("run it with --enable-distributed-snapshotting", "get", "volumesnapshotcontent/nowhere", "-o=jsonpath={.status.error.message}")
	diagnosis := diagnose()
	require.Contains(t, diagnosis, "csi-doctor/nowhere: the snapshot controller did not say which node")
	require.NotContains(t, diagnosis, "not in distributed mode")
	i.Kubectl("annotate", "volumesnapshotcontent/nowhere", "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted=yes")
	i.Delete("volumesnapshotcontent/nowhere")
}
