package agent

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
)

// kube-controller-manager binds a claim with several API requests, and is limited to 20 requests a second. To speed up
// binding, the agent makes two of them itself: the status updates of the PV and of the claim. Each has a
// resourceVersion precondition, and if one fails the controller manager makes that update as usual.

const bindCompletedAnnotation = "pv.kubernetes.io/bind-completed"

// markVolumeBound sets a new PV's phase to Bound. That saves the controller manager one of its four requests for each
// claim.
func (a *agent) markVolumeBound(ctx context.Context, pv *corev1.PersistentVolume) {
	patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q}, "status": {"phase": %q}}`, pv.ResourceVersion, corev1.VolumeBound)
	_, _ = a.Client.CoreV1().PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
}

// markClaimsBound sets each claim's phase to Bound as soon as the controller manager has bound its spec. The scheduler
// does not wait for the phase, and a kubelet that finds the claim still Pending retries only after ten seconds.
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

// withBoundStatus returns a copy of the claim with its status set to Bound. It returns nil unless the claim and the PV
// that this agent provisioned for it refer to each other, and only the status remains to be updated.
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
