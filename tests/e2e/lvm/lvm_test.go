//go:build e2e

package lvm

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"stowage/backends"
	"stowage/tests/internal/harness"
)

// TestLVM is the sample that CI has time for.
func TestLVM(t *testing.T) {
	if ranInGuest(t) {
		return
	}
	t.Run("a thick volume's life through FlexVolume", func(t *testing.T) { lifeThroughFlexVolume(t, thick) })
	t.Run("a thin volume's life through CSI", func(t *testing.T) { lifeThroughCSI(t, thin) })
	t.Run("a raw block volume on used extents reads as zeros", rawOnUsedExtents)
	t.Run("a killed creation leaves nothing after gc", killedCreation)
	t.Run("a missing group is unavailable", missingGroup)
}

func lifeThroughFlexVolume(t *testing.T, poolText string) {
	d := newDriver(t, poolText)
	made := d.OK("provision", named("data", "size", "15Mi"))
	require.Equal(t, 16*backends.MiB, made.Volume.Size, "whole extents")
	dir := d.Mount("m", named("data"))
	d.Write(dir, "precious")
	d.Fails("InUse", "delete", named("data"))
	d.OK("expandfs", named("data"), "", dir, "48Mi", "16Mi")
	shell(d, "fallocate --length 30M m/large")
	d.Unmount(dir)

	shell(d, "vgchange -qq --activate n node-vg") // as a reboot does
	d.RequireSeed()
	d.OK("delete", named("data"))
	require.Empty(t, logicalVolumes(d))
}

func lifeThroughCSI(t *testing.T, poolText string) {
	d, ctx := newDriver(t, poolText), t.Context()
	endpoint := "unix://" + d.Path("csi.sock")
	server := (&harness.Daemon{
		Argv: []string{harness.Program("stowage-kube"), "csi", "--endpoint", endpoint, "--node", "guest", "--driver", d.Argv[0], "--pool", d.Path("pool.yaml")},
		Env:  []string{"STOWAGE_ROOT=" + d.Root}, Log: d.Path("server.log"),
	}).Start(t)
	defer server.Kill(t)
	harness.Await(t, func() error { return errorOf(os.Stat(d.Path("csi.sock"))) })
	conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer conn.Close() //nolint:errcheck // every call has had its answer
	controller, node := spec.NewControllerClient(conn), spec.NewNodeClient(conn)

	capability := &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{}},
	}
	made, err := controller.CreateVolume(ctx, &spec.CreateVolumeRequest{
		Name: "data", VolumeCapabilities: []*spec.VolumeCapability{capability}, CapacityRange: &spec.CapacityRange{RequiredBytes: 16 * backends.MiB},
	})
	require.NoError(t, err)
	id, staging, target := made.GetVolume().GetVolumeId(), d.Path("staging"), d.Path("m")
	require.NoError(t, os.Mkdir(staging, 0o750))
	inPod := func(use func()) {
		require.NoError(t, errorOf(node.NodeStageVolume(ctx, &spec.NodeStageVolumeRequest{VolumeId: id, StagingTargetPath: staging, VolumeCapability: capability})))
		require.NoError(t, errorOf(node.NodePublishVolume(ctx, &spec.NodePublishVolumeRequest{VolumeId: id, StagingTargetPath: staging, TargetPath: target, VolumeCapability: capability})))
		use()
		require.NoError(t, errorOf(node.NodeUnpublishVolume(ctx, &spec.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})))
		require.NoError(t, errorOf(node.NodeUnstageVolume(ctx, &spec.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: staging})))
	}
	inPod(func() { d.Write(target, "precious") })
	inPod(func() {
		larger := &spec.CapacityRange{RequiredBytes: 48 * backends.MiB}
		require.NoError(t, errorOf(controller.ControllerExpandVolume(ctx, &spec.ControllerExpandVolumeRequest{VolumeId: id, CapacityRange: larger, VolumeCapability: capability})))
		require.NoError(t, errorOf(node.NodeExpandVolume(ctx, &spec.NodeExpandVolumeRequest{VolumeId: id, VolumePath: target, CapacityRange: larger, VolumeCapability: capability})))
		require.Equal(t, "precious", d.Read(target))
		shell(d, "fallocate --length 30M m/large")
	})
	require.NoError(t, errorOf(controller.DeleteVolume(ctx, &spec.DeleteVolumeRequest{VolumeId: id})))
	require.Empty(t, logicalVolumes(d))
}

func errorOf[Result any](_ Result, err error) error { return err }

// usedGroup makes the group "used" on /dev/vdc, all of whose extents hold an earlier volume's data.
func usedGroup(t *testing.T, mebibytes int) harness.Driver {
	d := newDriver(t, "backend: lvm\nsettings: {volumeGroup: used}\n")
	require.NoError(t, os.WriteFile("/dev/vdc", bytes.Repeat([]byte("secret!\n"), mebibytes<<17), 0))
	shell(d, fmt.Sprintf("pvcreate -qq --yes --setphysicalvolumesize %dm /dev/vdc; vgcreate -qq used /dev/vdc", mebibytes))
	t.Cleanup(func() { shell(d, "vgremove -qq --force used; wipefs -qa /dev/vdc") })
	return d
}

func rawOnUsedExtents(t *testing.T) {
	d, raw := usedGroup(t, 29), named("raw", "volumeMode", "Block", "size", "8Mi")
	d.Mount("dev", raw)
	shell(d, "cmp -n 8M dev /dev/zero")
	// The new part then lies on both sides of a neighbour.
	shell(d, "lvcreate -qq --name neighbour --extents 1 --zero n used /dev/vdc:3")
	d.OK("expandfs", raw, "", d.Path("dev"), "24Mi", "8Mi")
	shell(d, "cmp -n 24M dev /dev/zero")
	require.Equal(t, "secret", shell(d, "grep -a -m 1 -o secret /dev/used/neighbour"), "the extents had been used, and nobody else's were touched")
	d.Unmount(d.Path("dev"))
}

func killedCreation(t *testing.T) {
	d := newDriver(t, thick)
	// lvm outlives the driver. gc must wait for it, though lvm closes the volume's lock.
	orphan := d.WithTool("lvm", `if [ "$1" = lvcreate ]; then kill -9 $(/usr/bin/ps -o ppid= $PPID); /bin/sleep 4; trap ': >finished' EXIT; fi; $REAL "$@"`)
	require.Error(t, orphan.Command("provision", named("data", "size", "8Mi")).Run())
	d.Text("gc")
	require.FileExists(t, d.Path("finished"))
	require.Empty(t, logicalVolumes(d))
}

func missingGroup(t *testing.T) {
	d := newDriver(t, "backend: lvm\nsettings: {volumeGroup: absent}\n")
	require.Contains(t, d.Fails("Unavailable", "provision", named("data", "size", "8Mi")), `lvm says: Volume group "absent" not found`)
	d.Fails("Unavailable", "mount", d.Path("m"), named("data", "size", "8Mi"))
	d.Fails("Unavailable", "delete", named("data"))
	require.Contains(t, refusal(d, "ls"), `"absent"`)
	d.Unmount(d.Path("m"))
}
