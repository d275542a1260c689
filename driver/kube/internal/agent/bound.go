package agent

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
)

// The controller manager binds a claim in several steps, at 20 requests a second. The agent takes
// two of them itself. Each has a precondition, and where one fails the controller manager takes it.

const bindCompletedAnnotation = "pv.kubernetes.io/bind-completed"

// markVolumeBound is for a new PV. It spares a burst of claims one request in four.
func (a *agent) markVolumeBound(ctx context.Context, pv *corev1.PersistentVolume) {
	patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q}, "status": {"phase": %q}}`, pv.ResourceVersion, corev1.VolumeBound)
	_, _ = a.Client.CoreV1().PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
}

// markClaimsBound gives each claim its status as soon as the controller manager has bound it. The scheduler
// does not wait for that status, and a kubelet that finds a claim without it tries again only after ten seconds.
func (p *provisioner) markClaimsBound(ctx context.Context) {
	_, _ = p.claims.AddEventHandler(p.claims.filter(cache.ResourceEventHandlerFuncs{UpdateFunc: func(_, object any) { // it fails only once the informer has stopped
		claim, _ := object.(*corev1.PersistentVolumeClaim)
		if bound := p.withBoundStatus(claim); bound != nil {
			go func() {
				_, _ = p.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).UpdateStatus(ctx, bound, metav1.UpdateOptions{})
			}()
		}
	}}))
}

// withBoundStatus is nil unless the claim and the PV that was made for it here name each other, and only the status is left.
func (p *provisioner) withBoundStatus(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	if claim.Status.Phase != corev1.ClaimPending || claim.Annotations[bindCompletedAnnotation] == "" || claim.Spec.VolumeName != p.volumeName(claim) {
		return nil
	}
	pv := p.caches.volume(claim.Spec.VolumeName)
	if pv == nil || p.poolOfVolume(pv) != p || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID || p.isShared() && !p.leading.Load() {
		return nil
	}
	bound := claim.DeepCopy()
	bound.Status.Phase, bound.Status.AccessModes, bound.Status.Capacity = corev1.ClaimBound, pv.Spec.AccessModes, pv.Spec.Capacity
	return bound
}
