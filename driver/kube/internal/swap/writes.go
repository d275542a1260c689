package swap

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

const (
	claimProtection = "kubernetes.io/pvc-protection"
	bindCompleted   = "pv.kubernetes.io/bind-completed"
)

// writer makes every API write that a swap needs, so that the dry run sends the same requests as the real swap.
type writer struct {
	typedcorev1.CoreV1Interface
	dryRun []string
}

func (s Swap) writer() writer { return writer{CoreV1Interface: s.Client.CoreV1()} }

func (s Swap) dryWriter() writer { return writer{s.Client.CoreV1(), []string{metav1.DryRunAll}} }

func (w writer) setPolicy(ctx context.Context, volume string, policy corev1.PersistentVolumeReclaimPolicy) error {
	patch := fmt.Appendf(nil, `{"spec": {"persistentVolumeReclaimPolicy": %q}}`, policy)
	pv, err := w.PersistentVolumes().Patch(ctx, volume, types.MergePatchType, patch, metav1.PatchOptions{DryRun: w.dryRun})
	if err != nil {
		return err
	}
	return checkPolicy(pv, policy)
}

func checkPolicy(stored *corev1.PersistentVolume, want corev1.PersistentVolumeReclaimPolicy) error {
	if got := stored.Spec.PersistentVolumeReclaimPolicy; got != want {
		return fmt.Errorf("a mutating admission rule changes its reclaim policy from %s to %s", want, got)
	}
	return nil
}

func (w writer) createVolume(ctx context.Context, pv *corev1.PersistentVolume) error {
	stored, err := w.PersistentVolumes().Create(ctx, pv, metav1.CreateOptions{DryRun: w.dryRun})
	if err != nil {
		return err
	}
	return checkPolicy(stored, pv.Spec.PersistentVolumeReclaimPolicy)
}

func (w writer) createClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	_, err := w.PersistentVolumeClaims(claim.Namespace).Create(ctx, claim, metav1.CreateOptions{DryRun: w.dryRun})
	return err
}

// unprotectClaim removes the pvc-protection finalizer. Pods that are only waiting to start would otherwise block the
// claim's deletion.
func (w writer) unprotectClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	claim = claim.DeepCopy()
	claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(f string) bool { return f == claimProtection })
	_, err := w.PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{DryRun: w.dryRun})
	return err
}

// unprotectVolume sets Retain and removes a PV's finalizers. Their provisioner may no longer exist, or may react to the
// deletion by deleting the storage.
func (w writer) unprotectVolume(ctx context.Context, pv *corev1.PersistentVolume) error {
	pv = pv.DeepCopy()
	pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f != metav1.FinalizerOrphanDependents })
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	_, err := w.PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{DryRun: w.dryRun})
	return err
}

func (w writer) deleteClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	return w.PersistentVolumeClaims(claim.Namespace).Delete(ctx, claim.Name, w.deleteOptions(claim.UID))
}

func (w writer) deleteVolume(ctx context.Context, pv *corev1.PersistentVolume) error {
	return w.PersistentVolumes().Delete(ctx, pv.Name, w.deleteOptions(pv.UID))
}

// deleteOptions orphans the object's dependents, such as its snapshots, so that the garbage collector does not delete
// them.
func (w writer) deleteOptions(uid types.UID) metav1.DeleteOptions {
	orphan := metav1.DeletePropagationOrphan
	return metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &uid}, PropagationPolicy: &orphan, DryRun: w.dryRun}
}

// cleanMetadata returns an object's metadata without what the API server and the PV controller added.
func cleanMetadata(m metav1.ObjectMeta) metav1.ObjectMeta {
	annotations := maps.Clone(m.Annotations)
	for _, key := range []string{bindCompleted, "pv.kubernetes.io/bound-by-controller"} {
		delete(annotations, key)
	}
	return metav1.ObjectMeta{Name: m.Name, Namespace: m.Namespace, Labels: m.Labels, Annotations: annotations, OwnerReferences: m.OwnerReferences}
}

// newVolume returns To, reserved for the claim by name and not by UID. If a StatefulSet re-creates the claim first,
// that claim also binds to it, and not to new storage.
func (s Swap) newVolume() *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: cleanMetadata(s.To.ObjectMeta), Spec: *s.To.Spec.DeepCopy()}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	if s.Claim != nil {
		pv.Spec.ClaimRef = &corev1.ObjectReference{Kind: "PersistentVolumeClaim", APIVersion: "v1", Namespace: s.Claim.Namespace, Name: s.Claim.Name}
	}
	return pv
}

func (s Swap) newClaim() *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: cleanMetadata(s.Claim.ObjectMeta), Spec: *s.Claim.Spec.DeepCopy()}
	claim.Spec.VolumeName = s.To.Name
	// Set an empty class explicitly. Otherwise the claim would get the current default class, and count against that
	// class's quota.
	if _, annotated := claim.Annotations[corev1.BetaStorageClassAnnotation]; !annotated && claim.Spec.StorageClassName == nil {
		claim.Spec.StorageClassName = new(string)
	}
	return claim
}
