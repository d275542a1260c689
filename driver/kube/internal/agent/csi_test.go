package agent

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/backends"
	"stowage/driver/pool"
)

// service is a Controller service that notes what it is asked, and fails with err.
type service struct {
	spec.UnimplementedControllerServer
	asked      []string
	err        error
	snapshots  []string
	isComplete bool // a growth leaves nothing to the kubelet
}

func (s *service) note(words ...any) error {
	s.asked = append(s.asked, "["+strings.TrimSpace(fmt.Sprintln(words...))+"]")
	return s.err
}

func (s *service) ControllerExpandVolume(_ context.Context, r *spec.ControllerExpandVolumeRequest) (*spec.ControllerExpandVolumeResponse, error) {
	size := r.GetCapacityRange().GetRequiredBytes()
	rounded := (size + backends.MiB - 1) / backends.MiB * backends.MiB
	return &spec.ControllerExpandVolumeResponse{CapacityBytes: rounded, NodeExpansionRequired: !s.isComplete}, s.note("expand", r.GetVolumeId(), size)
}

func (s *service) ControllerPublishVolume(_ context.Context, r *spec.ControllerPublishVolumeRequest) (*spec.ControllerPublishVolumeResponse, error) {
	return &spec.ControllerPublishVolumeResponse{}, s.note("attach", r.GetVolumeId(), r.GetNodeId())
}

func (s *service) ControllerUnpublishVolume(_ context.Context, r *spec.ControllerUnpublishVolumeRequest) (*spec.ControllerUnpublishVolumeResponse, error) {
	return &spec.ControllerUnpublishVolumeResponse{}, s.note("detach", r.GetVolumeId(), r.GetNodeId())
}

func withCSI(t *testing.T, reach backends.AccessScope, objects ...runtime.Object) (fixture, *service) {
	class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "csi"}, Provisioner: "p.stowage"}
	f, s := newFixture(t, reach, succeeding, append(objects, class)...), &service{}
	f.csi, f.class = true, class.DeepCopy()
	f.update(func(now *state) { now.controller = s })
	return f, s
}

// boundCSI returns a claim of 8Mi that asks for request, and its PV on node.
func boundCSI(request, node string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	claim, has := newClaim("data", request), corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("8Mi")}
	claim.Spec.VolumeName, claim.Status.Phase, claim.Status.Capacity = "pv", corev1.ClaimBound, has
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv", Annotations: map[string]string{NodeAnnotation: node}}}
	pv.Spec.Capacity, pv.Spec.ClaimRef, pv.Spec.CSI = has, claimReference(claim), &corev1.CSIPersistentVolumeSource{Driver: "p.stowage", VolumeHandle: "data.p"}
	return claim, pv
}

func TestTheCSIClassMakesCSIVolumes(t *testing.T) {
	f, _ := withCSI(t, backends.OwnNode)
	f.class.MountOptions = []string{"noatime", "", "discard"}
	pv, _, err := f.provisionClaim(newClaim("data", "8Mi"))
	require.NoError(t, err)
	require.Equal(t, corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: "p.stowage", VolumeHandle: "pvc-data.p"}}, pv.Spec.PersistentVolumeSource)
	require.Equal(t, []string{"noatime", "discard"}, pv.Spec.MountOptions)
	require.Contains(t, f.calls()[0], `"mountOptions":"noatime,discard"`)

	device := newClaim("device", "8Mi")
	device.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	pv, _, err = f.provisionClaim(device)
	require.NoError(t, err)
	require.True(t, isBlock(pv.Spec.VolumeMode))
	require.Contains(t, f.calls()[1], `"volumeMode":"Block"`)

	f.class.Provisioner, f.class.MountOptions = f.Provisioner, nil
	_, _, err = f.provisionClaim(device)
	require.ErrorContains(t, err, "a FlexVolume cannot be a block device")
}

func TestANodeOffersOnlyWhatItsKubeletCanMount(t *testing.T) {
	for left, change := range map[string]func(fixture){
		"csi": func(f fixture) {
			f.update(func(s *state) { s.executable = pool.DriverDir(pool.CSIOnlyDir, "p") + "/p" })
		},
		"class": func(f fixture) { f.setRegistrationErr(errors.New("refused")) },
	} {
		f, _ := withCSI(t, backends.OwnNode)
		require.NoError(t, f.publish(t.Context(), false))
		require.Len(t, f.published(), 2)
		change(f)
		require.NoError(t, f.publish(t.Context(), false))
		require.Equal(t, map[string]string{left: "100Mi 100Mi"}, f.published())
	}
}

func TestWithCSIOffItsVolumesAreDeletedButNotMade(t *testing.T) {
	_, pv := boundCSI("8Mi", "node1")
	pv.Annotations[ProvisionedByAnnotation], pv.Annotations[identityAnnotation] = "p.stowage", ""
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Status.Phase = corev1.PersistentVolumeReclaimDelete, corev1.VolumeReleased
	f, _ := withCSI(t, backends.OwnNode, pv)
	f.csi = false
	_, state, err := f.provisionClaim(newClaim("new", "8Mi"))
	require.ErrorContains(t, err, "give it `csi: true`")
	require.Equal(t, controller.ProvisioningFinished, state)
	require.False(t, f.isOrphan(listedVolume{Name: "data.p", Claim: "shop/data"}), "its PV has another name")
	require.True(t, f.ShouldDelete(t.Context(), pv))
	require.NoError(t, f.Delete(t.Context(), pv))
	require.Equal(t, []string{`delete {"kubernetes.io/pvOrVolumeName":"data.p"}`}, f.calls())
}

func TestACSIVolumeIsBackedUpByItsHandleUnlessItIsADevice(t *testing.T) {
	claim, pv := boundCSI("8Mi", "node1")
	f, _ := withCSI(t, backends.OwnNode, claim, pv)
	for v, want := range map[listedVolume]bool{
		{Name: "data.p", Claim: "shop/data"}:                      true,
		{Name: "data.p", Claim: "shop/data", VolumeMode: "Block"}: false,
		{Name: pv.Name, Claim: "shop/gone"}:                       false,
	} {
		_, isWanted := f.targetFor(v)
		require.Equal(t, want, isWanted, v)
	}
}

func TestAGrowthRaisesThePVOnlyOnceTheStorageHasGrown(t *testing.T) {
	for want, s := range map[string]*service{
		"10Mi 8Mi NodeResizePending":         {},
		"10Mi 10Mi ":                         {isComplete: true},
		"8Mi 8Mi ControllerResizeInfeasible": {err: grpcstatus.Error(codes.ResourceExhausted, "full")},
		"8Mi 8Mi ControllerResizeInProgress": {err: grpcstatus.Error(codes.Unavailable, "down")},
	} {
		claim, pv := boundCSI("10M", "node1")
		f, _ := withCSI(t, backends.OwnNode, claim, pv)
		f.update(func(now *state) { now.controller = s })
		require.Equal(t, s.err, f.syncExpansion(t.Context(), f.caches.claim("shop/data")))
		require.Equal(t, []string{"[expand data.p 10000000]"}, s.asked)

		claim, err := f.client.CoreV1().PersistentVolumeClaims("shop").Get(t.Context(), "data", metav1.GetOptions{})
		require.NoError(t, err)
		pv, err = f.client.CoreV1().PersistentVolumes().Get(t.Context(), "pv", metav1.GetOptions{})
		require.NoError(t, err)
		require.Equal(t, want, fmt.Sprintf("%s %s %s", pv.Spec.Capacity.Storage(), claim.Status.Capacity.Storage(), claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]))
		require.Equal(t, s.err != nil, pendingExpansion(claim) != "", "only a failure is left to do")
	}
}

func TestOnlyOneAgentGrowsAVolume(t *testing.T) {
	for reach, node := range map[backends.AccessScope]string{backends.OwnNode: "node2", backends.OneNode: ""} {
		claim, pv := boundCSI("16Mi", node)
		f, s := withCSI(t, reach, claim, pv)
		require.NoError(t, f.syncExpansion(t.Context(), claim))
		require.Empty(t, s.asked)
	}
}

func TestAVolumeIsDetachedThoughItsPVIsGone(t *testing.T) {
	_, pv := boundCSI("8Mi", "")
	a := &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: "a"}}
	a.Spec = storagev1.VolumeAttachmentSpec{Attacher: "p.stowage", NodeName: "node2", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &pv.Name}}
	f, s := withCSI(t, backends.OneNode, pv, a)
	f.leading.Store(true)
	sync := func() (err error) {
		err = f.syncAttachment(t.Context(), a)
		a, _ = f.client.StorageV1().VolumeAttachments().Get(t.Context(), "a", metav1.GetOptions{})
		return err
	}
	s.err = grpcstatus.Error(codes.Unavailable, "no answer")
	require.Error(t, sync())
	require.Equal(t, "no answer", a.Status.AttachError.Message)
	require.Contains(t, a.Finalizers, attachedFinalizer, "it may have been attached all the same")
	s.err = nil
	require.NoError(t, sync())
	require.Equal(t, storagev1.VolumeAttachmentStatus{Attached: true}, a.Status)

	require.NoError(t, f.caches.volumes.GetStore().Delete(pv))
	a.DeletionTimestamp = new(metav1.Now())
	require.NoError(t, sync())
	require.Equal(t, "[detach data.p node2]", s.asked[2])
	require.Empty(t, a.Finalizers)
}

func TestAFailureThatIsWrittenDownDoesNotHastenItsRetry(t *testing.T) {
	claim, _ := boundCSI("16Mi", "node1")
	f, _ := withCSI(t, backends.OwnNode, claim)
	attempts := make(chan time.Time, 100)
	startController(t.Context(), f.provisioner, f.caches.claims, pendingExpansion, func(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
		attempts <- time.Now()
		claim = claim.DeepCopy()
		claim.Status.Conditions = []corev1.PersistentVolumeClaimCondition{{Message: time.Now().String()}}
		_, err := f.client.CoreV1().PersistentVolumeClaims("shop").UpdateStatus(ctx, claim, metav1.UpdateOptions{})
		return errors.Join(err, errors.New("failed"))
	})
	first, second := <-attempts, <-attempts
	require.GreaterOrEqual(t, second.Sub(first), minRetryDelay)
}
