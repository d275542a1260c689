//go:build e2e

package csi

import (
	"encoding/base64"
	"os/exec"
	"strings"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

func onHost(name string) *spec.Topology {
	return &spec.Topology{Segments: map[string]string{"kubernetes.io/hostname": name}}
}

func TestABadRequestMakesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, "bad", imagePool, "")
	type request = spec.CreateVolumeRequest
	for _, c := range []struct {
		spoil func(*request)
		code  codes.Code
		cause string
	}{
		{func(r *request) { r.Parameters = map[string]string{"fsTyp": "xfs"} }, codes.InvalidArgument, `"fsType"`},
		{func(r *request) { r.Parameters = map[string]string{"FromVolume": "other"} }, codes.InvalidArgument, "remove it"},
		{func(r *request) { r.Parameters = map[string]string{"kubernetes.io/pvOrVolumeName": "other"} }, codes.InvalidArgument, "remove it"},
		{func(r *request) { r.VolumeCapabilities[0] = filesystem("ntfs") }, codes.InvalidArgument, "ext4 or xfs"},
		{func(r *request) { r.VolumeCapabilities[0] = filesystem("", "suid") }, codes.InvalidArgument, "suid"},
		{func(r *request) { r.VolumeCapabilities = append(r.VolumeCapabilities, device()) }, codes.InvalidArgument, "either"},
		{func(r *request) {
			r.VolumeCapabilities[0].AccessMode.Mode = spec.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
		}, codes.InvalidArgument, "one node at a time"},
		{func(r *request) { r.CapacityRange.RequiredBytes = -1 }, codes.InvalidArgument, "negative"},
		{func(r *request) { r.CapacityRange.RequiredBytes = 1 << 60 }, codes.OutOfRange, "1Pi"},
		{func(r *request) { r.CapacityRange.RequiredBytes = 1 << 49 }, codes.ResourceExhausted, "512Ti"},
		{func(r *request) { r.CapacityRange.LimitBytes = mib }, codes.OutOfRange, "limit"},
		{func(r *request) { r.CapacityRange.LimitBytes, r.VolumeCapabilities[0] = size, filesystem("xfs") }, codes.OutOfRange, "raise the limit"},
		{func(r *request) {
			r.AccessibilityRequirements = &spec.TopologyRequirement{Requisite: []*spec.Topology{onHost("node-b")}}
		}, codes.ResourceExhausted, "node-local"},
	} {
		bad := creation("data", filesystem(""), nil)
		c.spoil(bad)
		require.Contains(t, r.refused(c.code, errorOf(r.CreateVolume(r.ctx, bad))), c.cause)
	}

	// As an option of the driver's mount, a size would create the volume.
	absent := volume{rig: r, id: "absent.bad", capability: filesystem("")}
	r.refused(codes.NotFound, absent.stage())
	for _, key := range []string{"size", "requestMiB", "existing", "kubernetes.io/pod.namespace"} {
		publication := absent.publication("a")
		publication.VolumeContext = map[string]string{key: "16"}
		require.Contains(t, r.refused(codes.InvalidArgument, errorOf(r.NodePublishVolume(r.ctx, publication))), key)
	}
	require.Empty(t, r.Volumes())
}

func TestAnyNameGivesAVolumeThatCanBeListed(t *testing.T) {
	t.Parallel()
	r := newRig(t, "names", dirPool, "")
	var ids []string
	for _, name := range []string{"data", "data.names", "--help", "données / 1", "données / 2", ".", strings.Repeat("n", 128)} {
		id := r.create(name, filesystem("")).id
		require.Equal(t, id, r.create(name, filesystem("")).id)
		require.LessOrEqual(t, len(id), 128)
		ids = append(ids, id)
	}
	// Each page's volumes have gone by the time that the next is asked for.
	var listed []string
	for request := (&spec.ListVolumesRequest{MaxEntries: 2}); len(listed) == 0 || request.StartingToken != ""; {
		page, err := r.ListVolumes(r.ctx, request)
		r.must(err)
		require.NotEmpty(t, page.GetEntries())
		for _, entry := range page.GetEntries() {
			require.Equal(t, onHost(node).GetSegments(), entry.GetVolume().GetAccessibleTopology()[0].GetSegments())
			listed = append(listed, entry.GetVolume().GetVolumeId())
			r.must(volume{rig: r, id: entry.GetVolume().GetVolumeId()}.remove())
		}
		request.StartingToken = page.GetNextToken()
	}
	require.ElementsMatch(t, ids, listed)
	require.Empty(t, r.Volumes())
}

func TestAPoolHasRoomOnlyForWhatItCanMake(t *testing.T) {
	t.Parallel()
	r := newRig(t, "room", dirPool, "")
	room := func(c *spec.VolumeCapability, host string) int64 {
		capacity, err := r.GetCapacity(r.ctx, &spec.GetCapacityRequest{VolumeCapabilities: []*spec.VolumeCapability{c}, AccessibleTopology: onHost(host)})
		r.must(err)
		return capacity.GetAvailableCapacity()
	}
	require.Greater(t, room(filesystem(""), node), int64(size))
	require.Zero(t, room(filesystem(""), "node-b"))
	require.Zero(t, room(device(), node))
	r.refused(codes.InvalidArgument, errorOf(r.CreateVolume(r.ctx, creation("raw", device(), nil))))

	v := r.create("data", filesystem(""))
	r.refused(codes.Unimplemented, v.snapshot("copy"))
	verdict, err := r.ValidateVolumeCapabilities(r.ctx, &spec.ValidateVolumeCapabilitiesRequest{VolumeId: v.id, VolumeCapabilities: []*spec.VolumeCapability{device()}})
	r.must(err)
	require.Nil(t, verdict.GetConfirmed())
	require.Contains(t, verdict.GetMessage(), "not a raw device")
}

func TestASecretReachesOnlyTheStorage(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	r := newRig(t, "secret", ceph.Pool("mapper: fuse"), `echo "$@" >>arguments; env >>arguments; exec $REAL "$@"`)
	const wrongKey = "AQBzZWNyZXQAAAAAEABzZWNyZXQtc2VjcmV0LXNlYw=="
	request := creation("data", filesystem(""), nil)
	request.Secrets = map[string]string{"key": wrongKey}
	_, refusal := r.CreateVolume(r.ctx, request)
	require.Error(t, refusal)

	request.Secrets["key"] = ceph.Key
	made, err := r.CreateVolume(r.ctx, request)
	r.must(err)
	v := volume{rig: r, id: made.GetVolume().GetVolumeId(), capability: filesystem(""), secrets: request.Secrets}
	v.startPod("a")
	r.must(v.write("a", "precious"))
	v.stopPod("a")
	r.must(v.remove())

	said := refusal.Error() + harness.Run(t, "cat", r.Path("arguments"), r.server.Log, r.PoolPath("stowage.log"))
	require.Contains(t, said, "mountdevice")
	for _, secret := range []string{wrongKey, ceph.Key} {
		require.NotContains(t, said, secret)
		require.NotContains(t, said, base64.StdEncoding.EncodeToString([]byte(secret)))
	}
}

func TestTheCommandRefusesWhatItCannotServe(t *testing.T) {
	t.Parallel()
	r := newRig(t, "command", dirPool, "")
	broken := r.WriteFile("broken.yaml", "name: broken\nbackend: floppy\n")
	for cause, flags := range map[string][]string{
		"another server is listening": nil,
		"is not a socket":             {"--endpoint", "unix://" + broken},
		"must be a Unix socket":       {"--endpoint", r.Path("csi.sock")},
		"limit for a socket":          {"--endpoint", "unix://" + r.Path(strings.Repeat("s", 108))},
		"--node is missing":           {"--node", ""},
		"--driver":                    {"--driver", r.Path("absent")},
		"floppy":                      {"--pool", broken},
		"no such file":                {"--pool", r.Path("absent.yaml")},
	} {
		cmd := exec.Command(r.server.Argv[0], r.server.Argv[1:]...)
		cmd.Args, cmd.Env = append(cmd.Args, flags...), r.server.Env
		_, err := harness.Try(cmd)
		require.Error(t, err)
		_, said, _ := strings.Cut(err.Error(), "exit status 1")
		require.Contains(t, said, cause)
	}
	require.FileExists(t, broken)

	r.server.Signal(t, unix.SIGTERM)
	r.server.AwaitExit()
	require.NoFileExists(t, r.Path("csi.sock"))
	r.start()
}
