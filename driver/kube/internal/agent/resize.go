package agent

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/kube/internal/pvsource"
)

// correctSizes makes a FlexVolume PV and its claim show the volume's real size after a failed expansion, so that the
// user can lower the request again.
//
// Two things leave them too large. Kubernetes raises the PV's capacity and the claim's allocated size without calling
// the driver, and never lowers them. And so that a pod can start, the driver may report a failed expansion to the
// kubelet as done, after which the API server refuses any lower request.
func (p *provisioner) correctSizes(ctx context.Context, name string) error {
	// Read the PV, then the claim, then the volume. Each is then at least as recent as the one before, so a concurrent
	// expansion is never undone.
	pv, err := p.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if err != nil || pv.Spec.ClaimRef == nil {
		return err
	}
	claims := p.Client.CoreV1().PersistentVolumeClaims(pv.Spec.ClaimRef.Namespace)
	claim, err := claims.Get(ctx, pv.Spec.ClaimRef.Name, metav1.GetOptions{})
	if err != nil || claim.UID != pv.Spec.ClaimRef.UID {
		return err
	}
	volume, err := p.describe(ctx, pvsource.VolumeOf(pv))
	if err != nil {
		return err
	}
	wanted := *claim.Spec.Resources.Requests.Storage()
	if wanted.CmpInt64(volume.Size) < 0 {
		wanted = *resource.NewQuantity(volume.Size, resource.BinarySI)
	}
	if pv.Spec.Capacity.Storage().Cmp(wanted) > 0 {
		patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q}, "spec": {"capacity": {"storage": %q}}}`, pv.ResourceVersion, &wanted)
		if _, err := p.Client.CoreV1().PersistentVolumes().Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
			return err
		}
		if p.isNodeLocal() {
			// Tell the driver the lower size, or the next mount would try for the withdrawn one. An error can be
			// ignored, because the kubelet repeats this call and reports a failure.
			_, _ = p.callWith(ctx, "expandfs", map[string]string{flex.NameKey: name}, "", "", strconv.FormatInt(wanted.Value(), 10), "0")
		}
	}
	corrected := claim.DeepCopy()
	correctStatus(&corrected.Status, volume.Size, wanted)
	if equality.Semantic.DeepEqual(claim.Status, corrected.Status) {
		return nil
	}
	if _, err := claims.UpdateStatus(ctx, corrected, metav1.UpdateOptions{}); err != nil {
		return err
	}
	if claim.Status.Capacity.Storage().CmpInt64(volume.Size) > 0 {
		p.warn(claim, claim.UID, "VolumeResizeFailed", fmt.Sprintf("the volume could not grow to %s, and is mounted with its %s; make room in its pool or lower the request, and then restart its pod",
			claim.Status.Capacity.Storage(), backends.FormatSize(volume.Size)))
	}
	return nil
}

// correctStatus lowers a claim's capacity to the size that its volume has, and its allocated size to the size that is
// wanted.
func correctStatus(s *corev1.PersistentVolumeClaimStatus, has int64, wanted resource.Quantity) {
	const storage = corev1.ResourceStorage
	isOverstated := s.Capacity.Storage().CmpInt64(has) > 0
	isWithdrawn := s.AllocatedResources.Storage().Cmp(wanted) > 0
	if isOverstated {
		s.Capacity[storage] = *resource.NewQuantity(has, resource.BinarySI)
	}
	if isWithdrawn {
		s.AllocatedResources[storage] = wanted
	}
	switch {
	case !isOverstated && !isWithdrawn:
	case s.Capacity.Storage().Cmp(wanted) < 0:
		// NodeResizePending makes the kubelet retry the expansion.
		s.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{storage: corev1.PersistentVolumeClaimNodeResizePending}
	default:
		s.AllocatedResourceStatuses = nil
		s.Conditions = slices.DeleteFunc(s.Conditions, isResizeCondition)
	}
}
