package agent

import (
	"context"
	"fmt"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// growthOf is empty unless a claim asks for more than it has, and the kubelet has not yet been given that to finish.
func growthOf(claim *corev1.PersistentVolumeClaim) string {
	request, step := claim.Spec.Resources.Requests.Storage(), claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
	isKubelets := step == corev1.PersistentVolumeClaimNodeResizePending || step == corev1.PersistentVolumeClaimNodeResizeInProgress
	if !isShort(claim) || isKubelets && request.Cmp(*claim.Status.AllocatedResources.Storage()) <= 0 {
		return ""
	}
	return request.String()
}

func isShort(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Status.Phase == corev1.ClaimBound && claim.Spec.Resources.Requests.Storage().Cmp(*claim.Status.Capacity.Storage()) > 0
}

// grow enlarges the storage of a CSI claim, and leaves its filesystem to the kubelet. The PV is
// raised only once the storage has grown, so a request that cannot be met keeps no pod from starting.
func (p *provisioner) grow(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	pv, controller := p.caches.volume(claim.Spec.VolumeName), p.now().controller
	if pv == nil || controller == nil || pv.Spec.CSI == nil || p.poolOfVolume(pv) != p || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		return nil
	}
	// A PV that was written by hand does not say which node has it.
	if p.isNodeLocal() && !isPlaced(pv) {
		if _, err := p.describe(ctx, driverName(pv)); err != nil {
			return err
		}
	} else if !p.actsFor(pv.Annotations[NodeAnnotation]) {
		return nil
	}
	err := p.growWith(ctx, controller, claim.DeepCopy(), pv)
	if err != nil && !apierrors.IsConflict(err) && ctx.Err() == nil {
		p.warn(claim, claim.UID, "VolumeResizeFailed", p.messageOf(err))
	}
	return err
}

func (p *provisioner) growWith(ctx context.Context, controller spec.ControllerServer, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) (err error) {
	claims, request := p.Client.CoreV1().PersistentVolumeClaims(claim.Namespace), *claim.Spec.Resources.Requests.Storage()
	// This keeps the kubelet back. It also fails if the cache is behind, so a request that has been withdrawn is not acted on.
	setGrowth(&claim.Status, request, corev1.PersistentVolumeClaimControllerResizeInProgress, corev1.PersistentVolumeClaimResizing, "")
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
		setGrowth(&claim.Status, request, step, corev1.PersistentVolumeClaimControllerResizeError, p.messageOf(err))
		_, _ = claims.UpdateStatus(ctx, claim, metav1.UpdateOptions{}) // the event says it too
		return err
	}
	size := *resource.NewQuantity(grown.GetCapacityBytes(), resource.BinarySI)
	patch := fmt.Appendf(nil, `{"metadata": {"uid": %q}, "spec": {"capacity": {"storage": %q}}}`, pv.UID, &size)
	if _, err := p.Client.CoreV1().PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
		return err
	}
	if grown.GetNodeExpansionRequired() {
		setGrowth(&claim.Status, size, corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimFileSystemResizePending, "The storage has grown. The kubelet does the rest once a pod has the volume.")
	} else {
		setGrowth(&claim.Status, size, "", "", "")
		claim.Status.Capacity = corev1.ResourceList{corev1.ResourceStorage: size}
	}
	_, err = claims.UpdateStatus(ctx, claim, metav1.UpdateOptions{})
	return err
}

// setGrowth puts into a status the size that is aimed for, and how far it has come. With no step, the growth has ended.
func setGrowth(s *corev1.PersistentVolumeClaimStatus, size resource.Quantity, step corev1.ClaimResourceStatus, condition corev1.PersistentVolumeClaimConditionType, message string) {
	s.AllocatedResources, s.AllocatedResourceStatuses = corev1.ResourceList{corev1.ResourceStorage: size}, nil
	s.Conditions = slices.DeleteFunc(s.Conditions, isAboutGrowth)
	if step != "" {
		s.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{corev1.ResourceStorage: step}
		s.Conditions = append(s.Conditions, corev1.PersistentVolumeClaimCondition{Type: condition, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(), Message: message})
	}
}

func isAboutGrowth(c corev1.PersistentVolumeClaimCondition) bool {
	return slices.Contains([]corev1.PersistentVolumeClaimConditionType{
		corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
		corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError,
	}, c.Type)
}
