//go:build e2e

package csi

import (
	"os"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protowire"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

func TestDataSurvivesCopiesAndGrowth(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		isCeph     bool
		capability *spec.VolumeCapability
	}{
		"image-ext4": {false, filesystem("ext4")}, "image-xfs": {false, filesystem("xfs")}, "image-block": {false, device()},
		"rbd-ext4": {true, filesystem("ext4")}, "rbd-block": {true, device()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			poolText := imagePool + "settings: {thin: true}\n"
			if c.isCeph {
				poolText = cephPool(t)
			}
			r := newRig(t, name, poolText, "")
			v := r.create("data", c.capability)
			v.startPod("a")
			r.must(v.write("a", "monday"))
			r.must(v.snapshot("monday"))
			r.must(v.write("a", "tuesday"))
			r.must(v.snapshot("monday")) // a repeat keeps the first

			reader := v.publication("b")
			reader.Readonly = true
			r.must(errorOf(r.NodePublishVolume(r.ctx, reader)))
			require.Equal(t, "tuesday", v.read("b"))
			require.Error(t, v.write("b", "never"))
			r.must(v.unpublish("b"))
			r.refused(codes.FailedPrecondition, v.remove())

			for want, source := range map[string]*spec.VolumeContentSource{"monday": fromSnapshot("monday"), "tuesday": fromVolume(v.id)} {
				request := creation(want, c.capability, source)
				request.CapacityRange = nil // so it has its source's size
				made, err := r.CreateVolume(r.ctx, request)
				r.must(err)
				copied := volume{rig: r, id: made.GetVolume().GetVolumeId(), capability: c.capability}
				require.Equal(t, want, copied.content())
				r.must(copied.remove())
			}

			const larger = 400 * mib
			grown, err := v.growStorage(larger - 1)
			r.must(err)
			require.EqualValues(t, larger, grown.GetCapacityBytes())
			require.True(t, grown.GetNodeExpansionRequired())
			if c.capability.GetMount().GetFsType() == "ext4" {
				// Not every host lets a mounted one grow.
				v.stopPod("a")
				v.startPod("a")
			}
			r.must(v.growAt("a", larger))
			require.InDelta(t, larger, v.stats().GetUsage()[0].GetTotal(), 80*mib)
			require.Equal(t, "tuesday", v.read("a"))
			v.stopPod("a")
			r.must(v.remove())
			r.must(r.removeSnapshot("monday"))
			require.Empty(t, r.Volumes())
		})
	}
}

func TestAVolumeIsTheSameThroughFlexVolume(t *testing.T) {
	t.Parallel()
	for _, poolText := range []string{imagePool, dirPool} {
		r := newRig(t, "both", poolText, "")
		v := r.create("pvc-1", filesystem("", "noatime"))
		require.Equal(t, "pvc-1.both", v.id)
		dir := r.Mount("flex", harness.FromPod("shop", v.id))
		r.Write(dir, "through flex")
		v.startPod("a")
		require.Equal(t, "through flex", v.read("a"))
		require.Contains(t, harness.Run(t, "findmnt", "-no", "OPTIONS", v.target("a")), "nosuid,nodev,noatime")
		r.must(v.write("a", "through CSI, at once"))
		require.Equal(t, "through CSI, at once\n", r.Read(dir))
		r.Unmount(dir)
		r.Fails("InUse", "delete", harness.Named(v.id))
		v.stopPod("a")

		// A plain name is for the namespace that owns it, and an inline volume for no PV at all.
		r.OK("provision", harness.Named("theirs", "size", "16Mi", "namespace", "bank"))
		theirs := volume{rig: r, id: "theirs", capability: filesystem("")}
		r.refused(codes.PermissionDenied, theirs.publish("a"))
		r.Text("grant", "theirs", "shop")
		r.must(theirs.publish("a"))
		r.must(theirs.unpublish("a"))
	}
}

func TestInlineVolumesAreOutOfReach(t *testing.T) {
	t.Parallel()
	r := newRig(t, "inline", imagePool, "")
	r.Unmount(r.Mount("flex", harness.FromPod("shop", "cache", "size", "16Mi")))
	inline := volume{rig: r, id: "shop/cache", capability: filesystem("")}
	r.refused(codes.NotFound, inline.publish("a"))
	r.refused(codes.NotFound, inline.snapshot("copy"))
	r.refused(codes.NotFound, errorOf(r.CreateVolume(r.ctx, creation("copy", filesystem(""), fromVolume(inline.id)))))
	r.must(inline.remove())
	list, err := r.ListVolumes(r.ctx, &spec.ListVolumesRequest{})
	r.must(err)
	require.Empty(t, list.GetEntries())
	require.Equal(t, []string{inline.id}, r.Names())
}

func TestExistingStorageIsMountedAndNeverDeleted(t *testing.T) {
	t.Parallel()
	owner := harness.NewNamedDriver(t, "owner", cephPool(t))
	owner.Seed()
	ceph := servers.GetCeph(t)
	ceph.Admin(t, "rbd export --no-progress "+backends.Key("owner", "data")+" - | rbd import --no-progress --image-feature layering - legacy")

	r := newRig(t, "borrower", cephPool(t), "")
	v := volume{rig: r, id: "existing:legacy", capability: filesystem("ext4")}
	require.Equal(t, "precious", v.content())
	r.refused(codes.PermissionDenied, v.remove())
	require.Contains(t, ceph.Admin(t, "rbd ls"), "legacy")
}

func TestAPodGetsItsDataThoughTheStagingMountHasGone(t *testing.T) {
	t.Parallel()
	r := newRig(t, "gone", imagePool, "")
	v := r.create("data", filesystem(""))
	v.startPod("a")
	r.must(v.write("a", "precious"))
	r.refused(codes.FailedPrecondition, v.unstage())
	harness.Run(t, "umount", v.target("a"), v.stagingPath())
	r.must(v.publish("a"))
	require.Equal(t, "precious", v.read("a"))
	v.stopPod("a")

	// What was written to a bare mount point is not the server's to remove.
	r.must(os.Mkdir(v.target("a"), 0o750))
	r.Write(v.target("a"), "stray")
	r.refused(codes.Internal, v.unpublish("a"))
	require.FileExists(t, v.target("a")+"/file")
}

func TestAFailedFilesystemIsReported(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "xfs_io")
	r := newRig(t, "failing", imagePool, "")
	v := r.create("data", filesystem(""))
	v.startPod("a")
	problems := func() []*spec.VolumeHealth_VolumeHealthEntry {
		health, err := r.NodeGetVolumeHealth(r.ctx, &spec.NodeGetVolumeHealthRequest{VolumeId: v.id, VolumePublishPath: v.target("a")})
		r.must(err)
		return health.GetVolumeHealth().GetHealthStatuses()
	}
	before := v.stats().GetUsage()
	harness.Run(t, "dd", "if=/dev/zero", "of="+v.dataPath("a"), "bs=1M", "count=4", "conv=fsync")
	after := v.stats().GetUsage()
	require.InDelta(t, 4*mib, after[0].GetUsed()-before[0].GetUsed(), mib/4)
	require.InDelta(t, 4*mib, before[0].GetAvailable()-after[0].GetAvailable(), mib/4)
	require.Equal(t, before[1].GetUsed()+1, after[1].GetUsed())
	require.Empty(t, problems())
	require.False(t, isAbnormal(t, v.stats()))

	harness.Run(t, "xfs_io", "-x", "-c", "shutdown", v.target("a"))
	require.Len(t, problems(), 1)
	require.Equal(t, spec.VolumeHealthErrorType_INACCESSIBLE, problems()[0].GetStatus())
	require.True(t, isAbnormal(t, v.stats()))
	v.stopPod("a")
}

// isAbnormal reads volume_condition.abnormal, which are fields 2 and 1 up to version 1.12 of the specification.
func isAbnormal(t *testing.T, stats *spec.NodeGetVolumeStatsResponse) bool {
	unknown := stats.ProtoReflect().GetUnknown()
	field, _, n := protowire.ConsumeTag(unknown)
	require.EqualValues(t, 2, field)
	condition, _ := protowire.ConsumeBytes(unknown[n:])
	field, _, n = protowire.ConsumeTag(condition)
	require.EqualValues(t, 1, field)
	value, _ := protowire.ConsumeVarint(condition[n:])
	return protowire.DecodeBool(value)
}
