//go:build e2e

package moving

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

// drivers are what a PV of the pool fast names, by its front end.
var drivers = map[string]string{"flex": "stowage/fast", "csi": "fast.stowage"}

// requireSettled checks that a claim is bound through a front end, and that nothing is left of a conversion.
func (r rig) requireSettled(claim, frontEnd string) {
	r.T.Helper()
	pv, state, _ := strings.Cut(r.Get("pvc/"+claim, "{.spec.volumeName} {.status.phase}{.metadata.annotations.stowage/move}"), " ")
	require.Equal(r.T, "Bound", state)
	require.Equal(r.T, drivers[frontEnd]+" Bound Delete", r.Get("pv/"+pv,
		"{.spec.flexVolume.driver}{.spec.csi.driver} {.status.phase} {.spec.persistentVolumeReclaimPolicy}{.metadata.annotations.stowage/convert}"))
	require.NotContains(r.T, r.System().Kubectl("get", "configmaps", "--selector=stowage/convert", "-o=yaml"), pv)
}

// requireMountedThrough looks at the directory in which the kubelet has a pod's volume.
func (r rig) requireMountedThrough(pod, plugin string) {
	r.T.Helper()
	node, _ := r.driverOf(r.Bound(pod))
	require.Contains(r.T, node.Shell(r.T, "cat /proc/self/mountinfo"), r.Get("pod/"+pod, "{.metadata.uid}")+"/volumes/"+plugin+"/")
}

func (r rig) requireRefusal(cause string, args ...string) {
	r.T.Helper()
	_, err := r.try(args...)
	require.ErrorContains(r.T, err, cause)
}

func TestDataIsTheSameThroughEitherFrontEnd(t *testing.T) {
	t.Parallel()
	r := newRig(t, "wiki")
	pod := cluster.Pod{Name: "pages", Volume: cluster.Claimed("pages")}
	r.Apply(cluster.Claim("pages", "stowage-fast", "16Mi", ""))
	r.Run(pod)
	r.Exec("pages", "echo through flex >/data/file")
	r.requireMountedThrough("pages", "stowage~fast")
	identity := func() string {
		return r.Get("pvc/pages", "{.metadata.uid} {.spec}") + r.Get("pv/"+r.Bound("pages"), "{.metadata.labels} {.spec.nodeAffinity} {.spec.capacity} {.spec.storageClassName}")
	}
	before, flex := identity(), r.Get("pv/"+r.Bound("pages"), "{.spec} {.metadata.annotations}")
	r.requireRefusal("pod pages uses it", "convert", "pages", "--to", "csi")

	r.StartDeleting("pod/pages")
	require.Contains(t, r.stowage("convert", "pages", "--to", "csi", "--dry-run"), "would convert")
	r.requireSettled("pages", "flex")
	require.Contains(t, r.example("kubectl stowage convert pages"), "converted claim wiki/pages")
	r.requireSettled("pages", "csi")
	require.Equal(t, before, identity())
	require.Contains(t, r.stowage("convert", "pvc/pages", "--to=CSI"), "is csi already")
	r.Run(pod)
	r.requireMountedThrough("pages", "kubernetes.io~csi")
	require.Equal(t, "through flex", r.Exec("pages", "cat /data/file; echo through csi >>/data/file"))

	r.Delete("pod/pages")
	pv := r.Bound("pages")
	r.Kubectl("patch", "pv", pv, `--patch={"spec": {"mountOptions": ["noatime"]}}`)
	r.requireRefusal("mountOptions", "convert", "pages", "--to", "flex")
	r.Kubectl("patch", "pv", pv, `--patch={"spec": {"mountOptions": null}}`)
	r.stowage("convert", "pages", "--to", "flex")
	r.requireSettled("pages", "flex")
	require.Equal(t, before, identity())
	require.Equal(t, flex, r.Get("pv/"+pv, "{.spec} {.metadata.annotations}"))
	r.Run(pod)
	r.requireMountedThrough("pages", "stowage~fast")
	require.Equal(t, "through flex\nthrough csi", r.Exec("pages", "cat /data/file"))

	// A converted claim grows, stays converted when it moves, and takes its volume with it when it is deleted.
	r.Delete("pod/pages")
	r.stowage("convert", "pages", "--to", "csi")
	r.Resize("pages", "32Mi")
	r.Await("pv/"+pv, "{.spec.capacity.storage}", "32Mi")
	from, _ := r.driverOf(pv)
	r.stowage("move", "pages", "--to-node", r.otherThan(from).Name)
	r.requireSettled("pages", "csi")
	r.stowage("convert", "pages", "--to", "flex")
	pv = r.Bound("pages")
	_, d := r.driverOf(pv)
	r.Delete("pvc/pages")
	r.AwaitGone("pv/" + pv)
	require.NotContains(t, d.Names(), pv)
}

func (r rig) otherThan(node *cluster.Node) *cluster.Node {
	if node == r.Nodes[0] {
		return r.Nodes[1]
	}
	return r.Nodes[0]
}

// Each step has a claim of its own. The test writes and reads through the driver, which is quicker than a pod.
func TestAConversionSurvivesAKillAtEveryStep(t *testing.T) {
	t.Parallel()
	r := newRig(t, "converting")
	node, claims := r.Nodes[0], []string{"held", "saved", "deleted", "created", "bound"}
	class := r.Class("converting", "stowage-fast", cluster.OnlyOn(node.Name))
	for _, claim := range claims {
		r.Apply(cluster.Claim(claim, class, "8Mi", ""))
	}
	volumes := map[string]string{}
	shell := func(claim, script string) string {
		d, dir := node.Driver(t, "fast"), "/run/converting-"+claim
		d.OK("mount", dir, harness.Options{"kubernetes.io/pvOrVolumeName": volumes[claim]}.JSON())
		defer d.OK("unmount", dir)
		return node.Shell(t, "cd "+dir+"; "+script)
	}
	for _, claim := range claims {
		volumes[claim] = r.Bound(claim)
		shell(claim, "echo "+claim+" >file")
	}
	forEach := func(step func(claim string)) {
		var all sync.WaitGroup
		for _, claim := range claims {
			all.Go(func() { step(claim) })
		}
		all.Wait()
		require.False(t, t.Failed())
	}
	// The second time, the run that follows the kill goes the other way.
	for _, to := range []string{"csi", "flex"} {
		forEach(func(claim string) {
			_, err := harness.Try(r.command("kill:convert-"+claim, "convert", claim, "--to", to))
			assert.ErrorContains(t, err, "killed", claim)
		})
		diagnosis, _ := r.Stowage("doctor")
		for _, claim := range claims {
			require.Contains(t, diagnosis, "`kubectl stowage convert "+claim+" -n converting --to "+to+"`")
			require.NotContains(t, diagnosis, "rm "+volumes[claim])
		}
		r.requireRefusal("being converted", "move", "held", "--to-node", "node2")
		forEach(func(claim string) {
			_, err := r.try("convert", claim, "--to", "csi")
			assert.NoError(t, err)
		})
		for _, claim := range claims {
			r.requireSettled(claim, "csi")
		}
	}
	for _, claim := range claims {
		require.Equal(t, claim, shell(claim, "cat file"))
	}

	// A run that was only asleep must not delete a PV that another has since given back.
	asleep := r.start("stop:convert-saved", "convert", "saved", "--to", "flex")
	harness.AwaitStopped(t, asleep.Process.Pid)
	r.stowage("convert", "saved", "--to", "csi")
	asleep.signal(unix.SIGCONT)
	require.Error(t, asleep.Wait())
	require.Contains(t, asleep.said(), "another run")
	r.requireSettled("saved", "csi")

	// Nor does the data go with a claim that is deleted while it is held.
	_, err := harness.Try(r.command("kill:convert-deleted", "convert", "deleted", "--to", "flex"))
	require.ErrorContains(t, err, "killed")
	r.Delete("pvc/deleted")
	r.requireRefusal("is retained", "convert", "deleted", "--to", "flex")
	r.Await("pv/"+volumes["deleted"], "{.status.phase} {.spec.persistentVolumeReclaimPolicy}", "Released Retain")
	require.Equal(t, "deleted", shell("deleted", "cat file"))
	r.StartDeleting("pvc", "--all")
	r.stowage("volumes", "destroy", volumes["deleted"])
}

func TestTheCommandsOnAClaimWorkThroughCSI(t *testing.T) {
	t.Parallel()
	r := newRig(t, "ledger")
	r.Apply(cluster.Claim("app", "stowage-fast-csi", "16Mi", ""), r.deployment("app"))
	from, to := r.awaitWriter("app", "app")
	var listing struct {
		Volumes []struct {
			Name, Kind string
			Mounted    bool
		}
	}
	require.NoError(t, json.Unmarshal([]byte(r.stowage("ls", "-n", r.Name, "-o=json")), &listing))
	require.Len(t, listing.Volumes, 1)
	require.Equal(t, r.Bound("app")+" claim", listing.Volumes[0].Name+" "+listing.Volumes[0].Kind)
	require.True(t, listing.Volumes[0].Mounted)
	blockers, _ := r.try("uninstall", "--dry-run")
	require.Contains(t, blockers, "pod ledger/app-")

	acknowledged, file := r.acknowledged("app", from), filepath.Join(t.TempDir(), "app.tar")
	r.stowage("export", "app", file)
	require.Subset(t, strings.Fields(harness.Run(t, "tar", "-xOf", file, "--wildcards", "*log")), acknowledged)
	r.stowage("snapshot", "create", "app", "monday")
	r.stowage("restore", "copy", "--snapshot=monday")
	r.requireSettled("copy", "csi")
	r.Run(cluster.Pod{Name: "copy", Volume: cluster.Claimed("copy")})
	require.Subset(t, strings.Fields(r.Exec("copy", "cat /data/log")), acknowledged)
	r.Delete("pod/copy", "pvc/copy")
	r.stowage("snapshot", "rm", "monday")

	r.stowage("move", "app", "--to-node", to.Name, "--stop")
	r.awaitWrites("app", to)
	r.requireWhole("app", "app")
	r.requireOnly("app", to)
	r.requireSettled("app", "csi")
	r.StartDeleting("deployments,pvc", "--all")
}

func TestARawBlockClaimIsRestoredButNeverConverted(t *testing.T) {
	t.Parallel()
	r := newRig(t, "raw")
	r.Apply(cluster.Claim("disk", r.Class("raw", "fast.stowage", ""), "8Mi", "volumeMode: Block"))
	r.Bound("disk")
	r.requireRefusal("raw block", "convert", "disk", "--to", "flex")
	r.stowage("snapshot", "create", "disk", "monday")
	r.requireRefusal("name a CSI class", "restore", "copy", "--snapshot=monday", "--class=stowage-fast")
	r.stowage("restore", "copy", "--snapshot=monday")
	r.requireSettled("copy", "csi")
	require.Equal(t, "Block", r.Get("pv/"+r.Bound("copy"), "{.spec.volumeMode}"))
	r.stowage("snapshot", "rm", "monday")
	r.Delete("pvc", "--all")
}

func TestAVolumeSnapshotIsRemovedOnlyThroughKubernetes(t *testing.T) {
	t.Parallel()
	r := newRig(t, "archive")
	r.StartSnapshotController(t)
	r.Apply(cluster.Claim("old", r.Class("archive", "stowage-fast", ""), "8Mi", ""),
		`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {name: archive}, driver: fast.stowage, deletionPolicy: Delete}`)
	r.Bound("old")
	r.stowage("convert", "old", "--to", "csi")
	r.Apply(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: monday}, spec: {volumeSnapshotClassName: archive, source: {persistentVolumeClaimName: old}}}`)
	r.Await("volumesnapshot/monday", "{.status.readyToUse}", "true")
	handle := r.Get("volumesnapshotcontent/"+r.Get("volumesnapshot/monday", "{.status.boundVolumeSnapshotContentName}"), "{.status.snapshotHandle}")
	name := strings.TrimPrefix(handle, "archive.")
	r.requireRefusal("of VolumeSnapshot archive/monday", "snapshot", "rm", name)
	blockers, _ := r.try("uninstall", "--dry-run")
	require.Contains(t, blockers, "of VolumeSnapshot archive/monday, cannot be deleted")
	r.Delete("volumesnapshot/monday", "pvc/old")
	require.NotContains(t, r.stowage("snapshot", "ls"), name)
}
