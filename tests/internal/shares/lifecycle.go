package shares

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const (
	firstSize = 4 * backends.MiB // the least that CephFS makes
	grownSize = 64 * backends.MiB
)

// overfill writes more than firstSize, in steps, since a server may check a quota only now and then.
func overfill(dir string) error {
	_, err := harness.Try(exec.Command("sh", "-ec", `for n in 1 2 3; do dd if=/dev/zero of="$0/big$n" bs=1M count=3 conv=fsync; done`, dir))
	return err
}

func (s Subject) flexLifecycle(t *testing.T) {
	d := NewDriver(t, s.Pool)
	data := harness.Named("data")
	made := d.OK("provision", harness.Named("data", "size", fmt.Sprint(firstSize))).Volume
	require.EqualValues(t, firstSize, made.Size)
	require.Equal(t, "many-nodes", made.Reach)

	dir := d.Mount("m", data)
	d.Write(dir, "precious")
	if err := overfill(dir); s.EnforcesSize {
		require.Error(t, err)
	} else {
		require.NoError(t, err)
	}
	d.Fails("InUse", "delete", data)
	d.Unmount(dir)
	Settle(d)
	require.Empty(t, sandbox.Mounts(t, d.Dir), "the client ends with its last volume")

	d.OK("expandvolume", data, "", fmt.Sprint(grownSize), fmt.Sprint(firstSize))
	require.EqualValues(t, grownSize, d.Describe("data").Size)
	require.Equal(t, "precious", d.Read(d.Mount("m", data)))
	require.NoError(t, overfill(dir))

	// A container can outlive its pod's unmount.
	container := d.Path("container")
	harness.Run(t, "mount", "--bind", "--mkdir", dir, container)
	d.Unmount(dir)
	require.Contains(t, d.Fails("InUse", "delete", data), container)
	harness.Run(t, "umount", container)

	Remove(d, "data")
	require.Empty(t, d.Names())
}

func (s Subject) csiLifecycle(t *testing.T) {
	d, ctx := NewDriver(t, s.Pool), t.Context()
	conn := serveCSI(d)
	controller, node := spec.NewControllerClient(conn), spec.NewNodeClient(conn)
	capability := &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER},
		AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{}},
	}
	made, err := controller.CreateVolume(ctx, &spec.CreateVolumeRequest{
		Name: "data", VolumeCapabilities: []*spec.VolumeCapability{capability}, CapacityRange: &spec.CapacityRange{RequiredBytes: firstSize},
	})
	require.NoError(t, err)
	id := made.GetVolume().GetVolumeId()
	staging, pod := d.Path("plugins/kubernetes.io/csi", d.Pool+".stowage", id, "globalmount"), d.Path("pods/a/volumes/kubernetes.io~csi", id)
	harness.Run(t, "mkdir", "-p", staging, pod)
	target := pod + "/mount"
	inPod := func(use func()) {
		_, err := node.NodeStageVolume(ctx, &spec.NodeStageVolumeRequest{VolumeId: id, StagingTargetPath: staging, VolumeCapability: capability})
		require.NoError(t, err)
		_, err = node.NodePublishVolume(ctx, &spec.NodePublishVolumeRequest{VolumeId: id, StagingTargetPath: staging, TargetPath: target, VolumeCapability: capability})
		require.NoError(t, err)
		use()
		_, err = node.NodeUnpublishVolume(ctx, &spec.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
		require.NoError(t, err)
		_, err = node.NodeUnstageVolume(ctx, &spec.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: staging})
		require.NoError(t, err)
	}

	inPod(func() { d.Write(target, "precious") })
	grown, err := controller.ControllerExpandVolume(ctx, &spec.ControllerExpandVolumeRequest{
		VolumeId: id, CapacityRange: &spec.CapacityRange{RequiredBytes: grownSize}, VolumeCapability: capability,
	})
	require.NoError(t, err)
	require.EqualValues(t, grownSize, grown.GetCapacityBytes())
	inPod(func() {
		require.Equal(t, "precious", d.Read(target))
		require.NoError(t, overfill(target))
	})
	Settle(d)
	_, err = controller.DeleteVolume(ctx, &spec.DeleteVolumeRequest{VolumeId: id})
	require.NoError(t, err)
	require.Empty(t, d.Names())
}

func serveCSI(d harness.Driver) *grpc.ClientConn {
	socket := d.Path("csi.sock")
	server := &harness.Daemon{
		Argv: []string{harness.Program("stowage-kube"), "csi", "--endpoint", "unix://" + socket, "--node", "first", "--driver", d.Argv[0], "--pool", d.Path("pool.yaml")},
		Env:  []string{"STOWAGE_ROOT=" + d.Root}, Log: d.Path("csi.log"),
	}
	server.Start(d.T)
	d.T.Cleanup(func() { server.Kill(d.T) })
	harness.Await(d.T, func() error {
		_, err := os.Stat(socket)
		return err
	})
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	require.NoError(d.T, err)
	d.T.Cleanup(func() { _ = conn.Close() })
	return conn
}

// twoNodes keeps a volume mounted on both throughout, so that each has a client whose caches can go out of date.
func (s Subject) twoNodes(t *testing.T) {
	a := NewDriver(t, s.Pool)
	b := s.second(a)
	data, late := harness.Named("data"), harness.Named("late")
	onA := a.Mount("m", harness.Named("data", "size", "16Mi"))
	onB := b.Mount("m", data)
	require.NotEqual(t, harness.Run(t, "stat", "-c%d", onA), harness.Run(t, "stat", "-c%d", onB), "the nodes must not share a client")
	a.Write(onA, "from a")
	awaitText(b, onB, "from a")
	b.Write(onB, "from b")
	awaitText(a, onA, "from b")

	// What one node has just seen to be absent, or to have other labels, it must not go on believing.
	b.Fails("NotFound", "mount", b.Path("late"), late)
	a.OK("provision", harness.Named("late", "size", "16Mi"))
	require.EqualValues(t, 16*backends.MiB, b.Describe("late").Size)
	a.OK("expandvolume", late, "", "32Mi", "16Mi")
	require.EqualValues(t, 32*backends.MiB, b.Describe("late").Size)
	a.OK("delete", late)
	require.Equal(t, []string{"data"}, b.Names())

	// Of two that ask for one name at once, for different namespaces, one wins.
	codes := make(chan string)
	for owner, d := range map[string]harness.Driver{"shop": a, "lab": b} {
		go func() { codes <- d.Call("provision", harness.Named("late", "size", "16Mi", "namespace", owner)).Code }()
	}
	require.ElementsMatch(t, []string{"", "Conflict"}, []string{<-codes, <-codes})
	b.OK("delete", late)

	// The two share a mount table, so a takes b's mount for a container of its own, and cannot settle yet.
	a.Unmount(onA)
	require.Contains(t, a.Fails("InUse", "delete", data), "another node")
	b.Unmount(onB)
	Settle(a)
	Settle(b)
	a.OK("delete", data)
}

// awaitText allows for a client that shows another's writes only after a while.
func awaitText(d harness.Driver, dir, want string) {
	d.T.Helper()
	harness.Await(d.T, func() error {
		if text, err := harness.Try(exec.Command("cat", dir+"/file")); text != want {
			return fmt.Errorf("%s holds %q, not %q (%w)", dir, text, want, err)
		}
		return nil
	})
}
