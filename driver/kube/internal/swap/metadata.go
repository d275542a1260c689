package swap

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// RestoreMetadata copies Claim's labels, annotations and owner references to a claim that something else, such as a
// StatefulSet, has created in its place. It omits an owner that no longer exists, because the garbage collector would
// then delete the claim.
func (s Swap) RestoreMetadata(ctx context.Context, made *corev1.PersistentVolumeClaim) error {
	made, want := made.DeepCopy(), s.newClaim()
	delete(want.Annotations, corev1.BetaStorageClassAnnotation) // it is immutable
	made.Labels, made.Annotations = labels.Merge(made.Labels, want.Labels), labels.Merge(made.Annotations, want.Annotations)
	for _, ref := range want.OwnerReferences {
		isThere := slices.ContainsFunc(made.OwnerReferences, func(other metav1.OwnerReference) bool { return other.UID == ref.UID })
		if isThere || ref.Controller != nil && *ref.Controller && metav1.GetControllerOf(made) != nil {
			continue
		}
		owner, err := s.readOwner(ctx, made.Namespace, ref)
		if err != nil {
			return err
		}
		if owner.UID == ref.UID && owner.DeletionTimestamp == nil {
			made.OwnerReferences = append(made.OwnerReferences, ref)
		}
	}
	_, err := s.Client.CoreV1().PersistentVolumeClaims(made.Namespace).Update(ctx, made, metav1.UpdateOptions{})
	return err
}
