//go:build e2e

package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestOnePodWritesAStaticPVAndTheNextReadsIt(t *testing.T) {
	t.Parallel()
	p := newPool(t, "static", 0, imagePool)
	p.staticClaim("static.data", "32Mi", "ext4")
	p.Run(p.claimant("writer"))
	require.Empty(t, p.Exec("writer", "ls -A /data"))
	require.Contains(t, p.Exec("writer", "echo hello >/data/file; dd if=/dev/zero of=/data/big bs=1M count=64 2>&1 || true"), "No space left")

	metric := `kubelet_volume_stats_capacity_bytes{namespace="static",persistentvolumeclaim="data"} (\S+)`
	metrics := []string{"get", "--raw=/api/v1/nodes/" + p.node.Name + "/proxy/metrics"}
	p.AwaitOutput(metric, metrics...)
	capacity, err := strconv.ParseFloat(regexp.MustCompile(metric).FindStringSubmatch(p.Kubectl(metrics...))[1], 64)
	require.NoError(t, err)
	require.Equal(t, p.MebibytesIn("writer"), int(capacity)>>20)
	require.InDelta(t, 28<<20, capacity, 4<<20)

	p.Delete("pod/writer")
	p.node.AwaitReleased(t, p.Name)
	p.Run(p.claimant("reader"))
	require.Equal(t, "hello", p.Exec("reader", "cat /data/file"))
}

func TestInlineVolumesAreKeptOrEphemeral(t *testing.T) {
	t.Parallel()
	p := newPool(t, "inline", 1, imagePool)
	kept := pod{Name: "kept", Node: p.node.Name, Volume: p.inline("size: 16Mi")}
	ephemeral := pod{Name: "ephemeral", Node: p.node.Name, Volume: p.inline(`size: 16Mi, ephemeral: "true"`)}
	p.Run(kept, ephemeral)
	p.Exec("kept", "echo kept >/data/file")
	require.Equal(t, "other", p.Exec("ephemeral", "touch /data/other; ls /data"))
	require.Len(t, p.driver.Names(), 2)

	p.Delete("pods", "--all")
	p.node.AwaitReleased(t, p.Name)
	require.Equal(t, []string{"inline/data"}, p.driver.Names())
	p.Run(kept, ephemeral)
	require.Equal(t, "kept", p.Exec("kept", "cat /data/file"))
	require.Empty(t, p.Exec("ephemeral", "ls -A /data"))
}

func TestFSGroupSubPathAndReadOnly(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ name, poolText string }{{"access-image", imagePool}, {"access-dir", "backend: dir\ninline: {}"}} {
		p := newPool(t, c.name, 1, c.poolText)
		volume := p.inline(`size: 16Mi, mode: "0700"`)
		p.Run(pod{Name: "grouped", Node: p.node.Name, Volume: volume, Spec: "securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 2000}"})
		require.Equal(t, "1000:2000", p.Exec("grouped", "mkdir /data/part; echo hello >/data/part/file; stat -c %u:%g /data/part/file"))

		p.Run(
			pod{Name: "part", Node: p.node.Name, Volume: volume, Mount: "subPath: part"},
			pod{Name: "by-field", Node: p.node.Name, Volume: "flexVolume: {driver: stowage/" + p.Name + ", readOnly: true, options: {size: 16Mi}}"},
			pod{Name: "by-option", Node: p.node.Name, Volume: p.inline(`size: 16Mi, readOnly: "true"`)},
		)
		require.Equal(t, "hello", p.Exec("part", "cat /data/file; echo again >/data/file"))
		for _, name := range []string{"by-field", "by-option"} {
			require.Regexp(t, "^again\n.*Read-only", p.Exec(name, "cat /data/part/file; touch /data/new 2>&1 || true"))
		}
	}
}

func TestAnXFSClaimGrowsUnderItsPod(t *testing.T) {
	t.Parallel()
	p := newPool(t, "grow-xfs", 0, imagePool)
	p.staticClaim("xfs.data", "300Mi", "xfs")
	p.Run(p.claimant("app"))
	p.Resize("data", "600Mi")
	p.Await("pvc/data", "{.status.capacity.storage}", "600Mi")
	require.Greater(t, p.MebibytesIn("app"), 500)
	require.Equal(t, "0", p.Get("pod/app", "{.status.containerStatuses[0].restartCount}"))
}

func TestAnExt4ClaimHasGrownOnceItsPodRestarts(t *testing.T) {
	t.Parallel()
	p := newPool(t, "grow-ext4", 0, imagePool)
	p.staticClaim("ext4.data", "32Mi", "ext4")
	p.Run(p.claimant("before"))
	p.Exec("before", "echo hello >/data/file")
	p.Resize("data", "128Mi")
	// Which of the two depends on whether root has CAP_SYS_RESOURCE.
	p.AwaitEvent("before", "next mount finishes the growth|NodeExpandVolume succeeded")
	p.Delete("pod/before")

	p.Run(p.claimant("after"))
	p.Await("pvc/data", "{.status.capacity.storage}", "128Mi")
	require.Greater(t, p.MebibytesIn("after"), 110)
	require.Equal(t, "file\nhello", p.Exec("after", "ls -A /data; cat /data/file"))
}

func TestAPodStartsThoughItsClaimCannotGrow(t *testing.T) {
	t.Parallel()
	p := newPool(t, "cannot-grow", 0, imagePool)
	p.staticClaim("stuck.data", "32Mi", "ext4")
	p.Run(p.claimant("before"))
	p.Exec("before", "echo hello >/data/file")
	p.Resize("data", "100Ti")
	p.AwaitEvent("before", "100Ti is needed")
	p.Delete("pod/before")

	p.Run(p.claimant("after"))
	require.Equal(t, "hello", p.Exec("after", "cat /data/file"))
	require.Contains(t, p.driver.Doctor(), "warning growth")
}

func TestAnotherNamespaceCannotReachAVolumeByNamingIt(t *testing.T) {
	t.Parallel()
	p := newPool(t, "bank", 0, imagePool)
	p.staticClaim("ledger", "16Mi", "ext4")
	p.Run(p.claimant("owner"), pod{Name: "inline-owner", Node: p.node.Name, VolumeName: "vault", Volume: p.inline("size: 16Mi")})
	p.Exec("owner", "touch /data/private")
	p.Exec("inline-owner", "touch /data/private")

	other := p.Cluster.Namespace(t, "not-the-bank")
	other.Apply(
		pod{Name: "by-name", Node: p.node.Name, VolumeName: "ledger", Volume: p.inline("")}.Manifest(),
		pod{Name: "by-lookalike", Node: p.node.Name, VolumeName: "ledger", Volume: p.inline(`"kuberneteſ.io/pod.namespace": bank`)}.Manifest())
	other.Run(pod{Name: "with-size", Node: p.node.Name, VolumeName: "vault", Volume: p.inline("size: 16Mi")})
	require.Empty(t, other.Exec("with-size", "ls -A /data"))
	other.AwaitEvent("by-name", `does not belong to namespace "not-the-bank"`)
	other.AwaitEvent("by-lookalike", "unknown key")
	require.Equal(t, "Pending Pending", other.Get("pod/by-name", "{.status.phase}")+" "+other.Get("pod/by-lookalike", "{.status.phase}"))
	other.Delete("pods", "--all")
}

func TestTheControllerManagerAttaches(t *testing.T) {
	t.Parallel()
	p := newPool(t, "attached", 0, imagePool+"attach: controller")
	p.staticClaim("attached.data", "16Mi", "ext4")
	p.Run(p.claimant("app"))
	p.Exec("app", "touch /data/file")
	volume := p.driver.Describe("attached.data")
	require.Equal(t, p.node.Name, volume.AttachedTo)
	require.Len(t, volume.Mounts, 2, "the kubelet's own, and the pod's")
	attached := `{.status.volumesAttached[?(@.name=="stowage/attached/attached.data")].devicePath}`
	p.Await("node/"+p.node.Name, attached, sandbox.LoopDevices("stowage/attached")[0])

	p.Delete("pod/app")
	harness.Await(t, func() error {
		_, err := p.node.Try(`grep 'detach "attached.data" "node1": Success' /var/lib/stowage/attached/stowage.log`)
		return err
	})
	require.Empty(t, p.driver.Describe("attached.data").AttachedTo)
}

func TestAPodDeletedWhileTheKubeletIsDownIsCleanedUp(t *testing.T) {
	p := newPool(t, "orphan", 1, imagePool)
	p.Run(pod{Name: "app", Node: p.node.Name, Volume: p.inline(`size: 16Mi, ephemeral: "true"`)})
	p.node.Kubelet.Kill(t)
	p.Delete("pod/app", "--force", "--grace-period=0")
	require.Len(t, p.driver.Volumes()[0].Mounts, 1)

	p.node.Kubelet.Start(t)
	p.node.AwaitReleased(t, p.Name)
	require.Empty(t, p.driver.Volumes())
	p.node.AwaitReady(t)
}

func TestAStaticPodStartsWithItsDataWhileTheAPIServerIsDown(t *testing.T) {
	p := newPool(t, "edge", 1, imagePool)
	const manifest = "/var/lib/kubelet/static/counter.yaml"
	counter := pod{Name: "counter", Volume: p.inline("size: 16Mi"), Container: `command: [sh, -c, "printf x >>/data/boots; sync /data/boots; sleep 1d"]`}
	require.NoError(t, os.WriteFile(p.node.Path(manifest), []byte(counter.Manifest()), 0o644))
	awaitBoots := func(want string) {
		t.Helper()
		harness.Await(t, func() error {
			files, _ := filepath.Glob(p.node.Path("/var/lib/kubelet/pods/*/volumes/stowage~edge/data/boots"))
			for _, file := range files {
				if boots, _ := os.ReadFile(file); string(boots) == want {
					return nil
				}
			}
			return errors.New("no pod has written " + want)
		})
	}
	awaitBoots("x")

	p.WithoutControlPlane(t, func() {
		p.node.PowerOff(t)
		p.node.Boot(t)
		awaitBoots("xx")
		_, err := p.Try("", "get", "nodes")
		require.ErrorContains(t, err, "refused")
	})
	// A kubelet that has not caught up with a pod takes minutes to stop it.
	mirror := cluster.Namespace{Cluster: p.Cluster, T: t, Name: "default"}
	mirror.Await("pod/counter-"+p.node.Name, "{.status.containerStatuses[0].restartCount} {.status.containerStatuses[0].ready}", "1 true")
	require.NoError(t, os.Remove(p.node.Path(manifest)))
}
