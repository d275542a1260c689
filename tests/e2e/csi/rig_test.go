//go:build e2e

package csi

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const (
	node = "node-a"
	mib  = 1 << 20
	size = 16 * mib
)

// rig is a server for a pool of its own, a client of it, and the driver as a shell runs it.
type rig struct {
	harness.Driver
	spec.IdentityClient
	spec.ControllerClient
	spec.NodeClient

	ctx    context.Context
	server *harness.Daemon
}

// newRig serves a pool. script, if given, is a shell script that the server runs in place of the driver.
func newRig(t *testing.T, name, poolText, script string) *rig {
	r := &rig{Driver: harness.NewNamedDriver(t, name, poolText), ctx: context.Background()}
	driver := harness.Program("stowage")
	if script != "" {
		driver = r.WriteFile("driver", fmt.Sprintf("#!/bin/sh\ncd %s; REAL=%s\n%s\n", r.Dir, driver, script))
	}
	r.server = &harness.Daemon{
		Argv: []string{harness.Program("stowage-kube"), "csi", "--endpoint", r.endpoint(), "--node", node, "--driver", driver, "--pool", r.Path("pool.yaml")},
		Env:  []string{"STOWAGE_ROOT=" + r.Root}, Log: r.Path("server.log"),
	}
	r.start()
	t.Cleanup(func() { r.server.Kill(t) })
	return r
}

func (r *rig) endpoint() string { return "unix://" + r.Path("csi.sock") }

// start returns once the server answers.
func (r *rig) start() {
	r.server.Start(r.T)
	harness.Await(r.T, func() error {
		conn, err := grpc.NewClient(r.endpoint(), grpc.WithTransportCredentials(insecure.NewCredentials()))
		require.NoError(r.T, err)
		r.T.Cleanup(func() { _ = conn.Close() })
		r.IdentityClient, r.ControllerClient, r.NodeClient = spec.NewIdentityClient(conn), spec.NewControllerClient(conn), spec.NewNodeClient(conn)
		if _, err := r.GetPluginInfo(r.ctx, &spec.GetPluginInfoRequest{}); err != nil {
			log, _ := os.ReadFile(r.server.Log)
			return fmt.Errorf("%w: %s", err, log)
		}
		return nil
	})
}

func errorOf[Response any](_ Response, err error) error { return err }

func (r *rig) must(err error) {
	r.T.Helper()
	require.NoError(r.T, err)
}

// refused requires an error with the code, and returns its message.
func (r *rig) refused(code codes.Code, err error) string {
	r.T.Helper()
	require.Equal(r.T, code, status.Code(err), "%v", err)
	return status.Convert(err).Message()
}

func filesystem(fsType string, flags ...string) *spec.VolumeCapability {
	return &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{FsType: fsType, MountFlags: flags}},
	}
}

func device() *spec.VolumeCapability {
	c := filesystem("")
	c.AccessType = &spec.VolumeCapability_Block{Block: &spec.VolumeCapability_BlockVolume{}}
	return c
}

func fromSnapshot(id string) *spec.VolumeContentSource {
	return &spec.VolumeContentSource{Type: &spec.VolumeContentSource_Snapshot{Snapshot: &spec.VolumeContentSource_SnapshotSource{SnapshotId: id}}}
}

func fromVolume(id string) *spec.VolumeContentSource {
	return &spec.VolumeContentSource{Type: &spec.VolumeContentSource_Volume{Volume: &spec.VolumeContentSource_VolumeSource{VolumeId: id}}}
}

func creation(name string, c *spec.VolumeCapability, source *spec.VolumeContentSource) *spec.CreateVolumeRequest {
	return &spec.CreateVolumeRequest{Name: name, VolumeCapabilities: []*spec.VolumeCapability{c}, CapacityRange: &spec.CapacityRange{RequiredBytes: size}, VolumeContentSource: source}
}

// volume makes the calls that Kubernetes would for one volume, with the paths that the kubelet would give.
type volume struct {
	*rig
	id         string
	capability *spec.VolumeCapability
	secrets    map[string]string
}

func (r *rig) create(name string, c *spec.VolumeCapability) volume {
	r.T.Helper()
	made, err := r.CreateVolume(r.ctx, creation(name, c, nil))
	r.must(err)
	return volume{rig: r, id: made.GetVolume().GetVolumeId(), capability: c}
}

func (v volume) isDevice() bool { return v.capability.GetBlock() != nil }

func (v volume) stagingPath() string {
	return v.Path("plugins/kubernetes.io/csi", v.Pool+".stowage", v.id, "globalmount")
}

func (v volume) target(pod string) string {
	if v.isDevice() {
		return v.Path("plugins/kubernetes.io/csi/volumeDevices/publish", v.id, pod)
	}
	return v.Path("pods", pod, "volumes/kubernetes.io~csi", v.id, "mount")
}

func (v volume) stage() error {
	v.must(os.MkdirAll(v.stagingPath(), 0o750))
	return errorOf(v.NodeStageVolume(v.ctx, &spec.NodeStageVolumeRequest{VolumeId: v.id, StagingTargetPath: v.stagingPath(), VolumeCapability: v.capability, Secrets: v.secrets}))
}

func (v volume) unstage() error {
	return errorOf(v.NodeUnstageVolume(v.ctx, &spec.NodeUnstageVolumeRequest{VolumeId: v.id, StagingTargetPath: v.stagingPath()}))
}

func (v volume) publication(pod string) *spec.NodePublishVolumeRequest {
	v.must(os.MkdirAll(filepath.Dir(v.target(pod)), 0o750))
	return &spec.NodePublishVolumeRequest{
		VolumeId: v.id, StagingTargetPath: v.stagingPath(), TargetPath: v.target(pod), VolumeCapability: v.capability, Secrets: v.secrets,
		VolumeContext: map[string]string{
			"csi.storage.k8s.io/pod.namespace": "shop", "csi.storage.k8s.io/pod.uid": pod, "csi.storage.k8s.io/ephemeral": "false",
			"storage.kubernetes.io/csiProvisionerIdentity": "1",
		},
	}
}

func (v volume) publish(pod string) error {
	return errorOf(v.NodePublishVolume(v.ctx, v.publication(pod)))
}

func (v volume) unpublish(pod string) error {
	return errorOf(v.NodeUnpublishVolume(v.ctx, &spec.NodeUnpublishVolumeRequest{VolumeId: v.id, TargetPath: v.target(pod)}))
}

func (v volume) remove() error {
	return errorOf(v.DeleteVolume(v.ctx, &spec.DeleteVolumeRequest{VolumeId: v.id, Secrets: v.secrets}))
}

func (v volume) snapshot(name string) error {
	return errorOf(v.CreateSnapshot(v.ctx, &spec.CreateSnapshotRequest{Name: name, SourceVolumeId: v.id}))
}

func (r *rig) removeSnapshot(id string) error {
	return errorOf(r.DeleteSnapshot(r.ctx, &spec.DeleteSnapshotRequest{SnapshotId: id}))
}

func (v volume) growStorage(bytes int64) (*spec.ControllerExpandVolumeResponse, error) {
	return v.ControllerExpandVolume(v.ctx, &spec.ControllerExpandVolumeRequest{VolumeId: v.id, CapacityRange: &spec.CapacityRange{RequiredBytes: bytes}, VolumeCapability: v.capability})
}

func (v volume) growAt(pod string, bytes int64) error {
	return errorOf(v.NodeExpandVolume(v.ctx, &spec.NodeExpandVolumeRequest{
		VolumeId: v.id, VolumePath: v.target(pod), CapacityRange: &spec.CapacityRange{RequiredBytes: bytes}, VolumeCapability: v.capability,
	}))
}

// stats asks at the mount of the pod "a".
func (v volume) stats() *spec.NodeGetVolumeStatsResponse {
	v.T.Helper()
	stats, err := v.NodeGetVolumeStats(v.ctx, &spec.NodeGetVolumeStatsRequest{VolumeId: v.id, VolumePath: v.target("a")})
	v.must(err)
	return stats
}

func (v volume) startPod(pod string) {
	v.T.Helper()
	v.must(v.stage())
	v.must(v.publish(pod))
	// The kubelet makes an entry here as a container starts. Until then, the driver puts the pod's start before a growth.
	v.must(os.MkdirAll(v.Path("pods", pod, "containers"), 0o750))
	v.must(errorOf(os.MkdirTemp(v.Path("pods", pod, "containers"), "")))
}

// stopPod is for a volume's last pod.
func (v volume) stopPod(pod string) {
	v.T.Helper()
	v.must(v.unpublish(pod))
	v.must(v.unstage())
	require.NoFileExists(v.T, v.target(pod))
	require.NoDirExists(v.T, v.target(pod))
}

// dataPath is the device, or a file in the filesystem.
func (v volume) dataPath(pod string) string {
	v.T.Helper()
	require.Len(v.T, sandbox.Mounts(v.T, v.target(pod)), 1)
	if v.isDevice() {
		return v.target(pod)
	}
	return filepath.Join(v.target(pod), "file")
}

// write and read use a child, since one that another test forks would have our descriptors for a moment, and keep the volume busy.
func (v volume) write(pod, line string) error {
	_, err := harness.Try(exec.Command("sh", "-c", `echo "$1" | dd of="$0" conv=fsync,notrunc`, v.dataPath(pod), line))
	return err
}

func (v volume) read(pod string) string {
	v.T.Helper()
	return harness.Run(v.T, "head", "-n", "1", v.dataPath(pod))
}

// content starts a pod to read the volume, and stops it again.
func (v volume) content() string {
	v.T.Helper()
	v.startPod("reader")
	defer v.stopPod("reader")
	return v.read("reader")
}
