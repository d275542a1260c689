package agent

import (
	"context"
	"fmt"
	"slices"

	"stowage/driver/kube/internal/pvsource"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// pendingExpansion returns the requested size of a claim whose storage needs expanding. It is empty if the claim has
// its size, or if only the kubelet's part of the expansion remains.
func pendingExpansion(claim *corev1.PersistentVolumeClaim) string {
	request, step := claim.Spec.Resources.Requests.Storage(), claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
	isNodeStep := step == corev1.PersistentVolumeClaimNodeResizePending || step == corev1.PersistentVolumeClaimNodeResizeInProgress
	if !needsExpansion(claim) || isNodeStep && request.Cmp(*claim.Status.AllocatedResources.Storage()) <= 0 {
		return ""
	}
	return request.String()
}

func needsExpansion(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Status.Phase == corev1.ClaimBound && claim.Spec.Resources.Requests.Storage().Cmp(*claim.Status.Capacity.Storage()) > 0
}

// syncExpansion expands the storage of a CSI claim, and leaves its filesystem to the kubelet. The PV's capacity is
// raised only after the storage has grown, so a request that cannot be met does not stop pods from starting.
func (p *provisioner) syncExpansion(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	pv, controller := p.caches.volume(claim.Spec.VolumeName), p.currentState().controller
	if pv == nil || controller == nil || pv.Spec.CSI == nil || p.poolOfVolume(pv) != p || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		return nil
	}
	// A static PV does not record its node, so ask the driver whether the volume is here.
	if p.isNodeLocal() && !hasNode(pv) {
		if _, err := p.describe(ctx, pvsource.VolumeOf(pv)); err != nil {
			return err
		}
	} else if !p.isResponsibleFor(pv.Annotations[NodeAnnotation]) {
		return nil
	}
	err := p.expand(ctx, controller, claim.DeepCopy(), pv)
	if err != nil && !apierrors.IsConflict(err) && ctx.Err() == nil {
		p.warn(claim, claim.UID, "VolumeResizeFailed", p.messageOf(err))
	}
	return err
}

func (p *provisioner) expand(ctx context.Context, controller spec.ControllerServer, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) (err error) {
	claims, request := p.Client.CoreV1().PersistentVolumeClaims(claim.Namespace), *claim.Spec.Resources.Requests.Storage()
	// ControllerResizeInProgress makes the kubelet wait. The update also fails if the cached claim is stale, so a
	// request that has since been withdrawn is not acted on.
	setResizeStatus(&claim.Status, request, corev1.PersistentVolumeClaimControllerResizeInProgress, corev1.PersistentVolumeClaimResizing, "")
	if claim, err = claims.UpdateStatus(ctx, claim, metav1.UpdateOptions{}); err != nil {
		return err
	}
	grown, err := controller.ControllerExpandVolume(ctx, &spec.ControllerExpandVolumeRequest{
		VolumeId: pv.Spec.CSI.VolumeHandle, CapacityRange: &spec.CapacityRange{RequiredBytes: requestOf(claim)}, VolumeCapability: capabilityOf(pv),
	})
	p.noteSpaceChanged()
	if err != nil {
		step := corev1.PersistentVolumeClaimControllerResizeInProgress
		if slices.Contains([]codes.Code{codes.InvalidArgument, codes.OutOfRange, codes.ResourceExhausted, codes.NotFound}, grpcstatus.Code(err)) {
			step = corev1.PersistentVolumeClaimControllerResizeInfeasible
		}
		setResizeStatus(&claim.Status, request, step, corev1.PersistentVolumeClaimControllerResizeError, p.messageOf(err))
		_, _ = claims.UpdateStatus(ctx, claim, metav1.UpdateOptions{}) // the caller also records an event
		return err
	}
	size := *resource.NewQuantity(grown.GetCapacityBytes(), resource.BinarySI)
	patch := fmt.Appendf(nil, `{"metadata": {"uid": %q}, "spec": {"capacity": {"storage": %q}}}`, pv.UID, &size)
	if _, err := p.Client.CoreV1().PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
		return err
	}
	if grown.GetNodeExpansionRequired() {
		setResizeStatus(&claim.Status, size, corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimFileSystemResizePending, "The storage has grown. The kubelet does the rest once a pod has the volume.")
	} else {
		setResizeStatus(&claim.Status, size, "", "", "")
		claim.Status.Capacity = corev1.ResourceList{corev1.ResourceStorage: size}
	}
	_, err = claims.UpdateStatus(ctx, claim, metav1.UpdateOptions{})
	return err
}

// setResizeStatus records in a claim's status the target size and the progress of an expansion. An empty step means
// that the expansion has finished.
func setResizeStatus(s *corev1.PersistentVolumeClaimStatus, size resource.Quantity, step corev1.ClaimResourceStatus, condition corev1.PersistentVolumeClaimConditionType, message string) {
	s.AllocatedResources, s.AllocatedResourceStatuses = corev1.ResourceList{corev1.ResourceStorage: size}, nil
	s.Conditions = slices.DeleteFunc(s.Conditions, isResizeCondition)
	if step != "" {
		s.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{corev1.ResourceStorage: step}
		s.Conditions = append(s.Conditions, corev1.PersistentVolumeClaimCondition{Type: condition, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(), Message: message})
	}
}

func isResizeCondition(c corev1.PersistentVolumeClaimCondition) bool {
	return slices.Contains([]corev1.PersistentVolumeClaimConditionType{
		corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
		corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError,
	}, c.Type)
}
