//go:build e2e

package model

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"stowage/tests/internal/harness"
)

// csiServer is `stowage-kube csi`, and a client of it.
type csiServer struct {
	spec.ControllerClient
	spec.NodeClient

	node           *node
	socket, driver string
	process        *exec.Cmd
	connection     *grpc.ClientConn
	wasKilled      atomic.Bool

	// lifeline is a pipe that the server and its drivers inherit. It ends when they all have.
	lifeline *os.File
}

func newCSIServer(n *node, name, driver string) *csiServer {
	s := &csiServer{node: n, socket: "unix://" + n.Path(name+".sock"), driver: driver}
	s.start()
	n.T.Cleanup(func() {
		s.kill()
		s.awaitEnd()
	})
	return s
}

// start runs on the node, and returns once the server answers.
func (s *csiServer) start() {
	t := s.node.T
	lifeline, inherited, err := os.Pipe()
	require.NoError(t, err)
	defer inherited.Close()
	s.process = exec.Command(harness.Program("stowage-kube"), "csi", "--endpoint", s.socket, "--node", s.node.name, "--driver", s.driver)
	s.process.Env, s.process.Stderr, s.process.ExtraFiles, s.lifeline = s.node.Env, os.Stderr, []*os.File{inherited}, lifeline
	require.NoError(t, s.process.Start())
	s.wasKilled.Store(false)
	harness.Await(t, func() error {
		s.connection, err = grpc.NewClient(s.socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
		require.NoError(t, err)
		if _, err = spec.NewIdentityClient(s.connection).GetPluginInfo(context.Background(), &spec.GetPluginInfoRequest{}); err != nil {
			_ = s.connection.Close()
		}
		return err
	})
	s.ControllerClient, s.NodeClient = spec.NewControllerClient(s.connection), spec.NewNodeClient(s.connection)
}

func (s *csiServer) kill() {
	s.wasKilled.Store(true)
	_ = s.process.Process.Kill() // it may have been killed already
}

// awaitEnd also waits for the drivers that a killed server has left to roll back.
func (s *csiServer) awaitEnd() {
	_ = s.process.Wait()
	_, _ = io.Copy(io.Discard, s.lifeline)
	s.lifeline.Close()
	_ = s.connection.Close()
}

var driverCodes = map[codes.Code]code{
	codes.OK: success, codes.NotFound: notFound, codes.AlreadyExists: conflict, codes.FailedPrecondition: inUse, codes.Unavailable: unavailable,
}

func (s *csiServer) call(o *operation) (code, string) {
	reply := status.Convert(s.send(context.Background(), o))
	if known, ok := driverCodes[reply.Code()]; ok {
		return known, reply.Message()
	}
	return code(reply.Code().String()), reply.Message()
}

func errorOf[Response any](_ Response, err error) error { return err }

func (s *csiServer) send(ctx context.Context, o *operation) error {
	id, dir, size := volumeName(o.volume), o.node.dirPath(o.dir), &spec.CapacityRange{RequiredBytes: int64(o.size) << 20}
	capability := &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{}},
	}
	switch {
	case o.verb == remove:
		return errorOf(s.DeleteVolume(ctx, &spec.DeleteVolumeRequest{VolumeId: id}))
	case o.verb == mountVolume && isStaging(o.dir):
		if o.readOnly {
			capability.AccessMode.Mode = spec.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY
		}
		return errorOf(s.NodeStageVolume(ctx, &spec.NodeStageVolumeRequest{VolumeId: id, StagingTargetPath: dir, VolumeCapability: capability}))
	case o.verb == mountVolume:
		return errorOf(s.NodePublishVolume(ctx, &spec.NodePublishVolumeRequest{
			VolumeId: id, StagingTargetPath: o.node.dirPath(o.node.firstDir), TargetPath: dir, VolumeCapability: capability, Readonly: o.readOnly,
			VolumeContext: map[string]string{"csi.storage.k8s.io/pod.namespace": "shop", "csi.storage.k8s.io/pod.uid": fmt.Sprint("pod-", o.dir)},
		}))
	case o.verb == unmount && isStaging(o.dir):
		return errorOf(s.NodeUnstageVolume(ctx, &spec.NodeUnstageVolumeRequest{VolumeId: id, StagingTargetPath: dir}))
	case o.verb == unmount:
		return errorOf(s.NodeUnpublishVolume(ctx, &spec.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: dir}))
	case o.verb == growStorage:
		return errorOf(s.ControllerExpandVolume(ctx, &spec.ControllerExpandVolumeRequest{VolumeId: id, CapacityRange: size}))
	case o.verb == growFilesystem: // at a path that no mount of the batch can take
		return errorOf(s.NodeExpandVolume(ctx, &spec.NodeExpandVolumeRequest{VolumeId: id, VolumePath: o.node.Path("elsewhere"), CapacityRange: size}))
	case o.verb == takeSnapshot:
		return errorOf(s.CreateSnapshot(ctx, &spec.CreateSnapshotRequest{Name: snapshotName(o.snapshot), SourceVolumeId: id}))
	case o.verb == removeSnapshot:
		return errorOf(s.DeleteSnapshot(ctx, &spec.DeleteSnapshotRequest{SnapshotId: snapshotName(o.snapshot)}))
	}
	return errorOf(s.CreateVolume(ctx, creation(o, capability)))
}

func creation(o *operation, capability *spec.VolumeCapability) *spec.CreateVolumeRequest {
	r := &spec.CreateVolumeRequest{Name: strings.TrimSuffix(volumeName(o.volume), "."+poolName), VolumeCapabilities: []*spec.VolumeCapability{capability}}
	switch o.verb {
	case clone:
		source := &spec.VolumeContentSource_VolumeSource{VolumeId: volumeName(o.source)}
		r.VolumeContentSource = &spec.VolumeContentSource{Type: &spec.VolumeContentSource_Volume{Volume: source}}
	case fromSnapshot:
		source := &spec.VolumeContentSource_SnapshotSource{SnapshotId: snapshotName(o.snapshot)}
		r.VolumeContentSource = &spec.VolumeContentSource{Type: &spec.VolumeContentSource_Snapshot{Snapshot: source}}
	default:
		r.CapacityRange = &spec.CapacityRange{RequiredBytes: firstSize << 20}
	}
	return r
}

// relayScript stands in for the driver of a CSI server. A process can trace only what it has started, so
// the script passes its arguments to the test through one FIFO, and takes the driver's outcome from another.
const relayScript = `#!/bin/sh
[ "$1" = init ] && exec %s "$@"
for argument; do [ "$argument" = - ] && read -r argument; printf '%%s\n' "$argument"; done >%s
{ read -r status; cat; } <%s
[ "$status" = killed ] && kill -KILL $$
exit "$status"
`

func (n *node) writeRelay() string {
	require.NoError(n.T, cmp.Or(unix.Mkfifo(n.Path("request"), 0o600), unix.Mkfifo(n.Path("outcome"), 0o600)))
	return n.WriteFile("relay", fmt.Sprintf(relayScript, n.Argv[0], n.Path("request"), n.Path("outcome")))
}

func (o *operation) isRelayed() bool {
	return o.frontEnd == csi && o.fault != "" && o.fault != killServer
}

// callThroughRelay makes a CSI call whose driver gets the operation's fault.
func (o *operation) callThroughRelay() {
	n, answered := o.node, make(chan struct{})
	go func() {
		defer close(answered)
		o.code, o.output = n.relay.call(o)
	}()
	request, err := os.ReadFile(n.Path("request"))
	assert.NoError(n.T, err)
	outcome := o.runDriver(strings.Split(strings.TrimSuffix(string(request), "\n"), "\n"))
	exit := map[bool]string{true: "0", false: "1"}[outcome.Succeeded]
	if o.wasHit && o.fault == killDriver {
		exit = "killed"
	}
	assert.NoError(n.T, os.WriteFile(n.Path("outcome"), []byte(exit+"\n"+outcome.Output), 0))
	<-answered
}
