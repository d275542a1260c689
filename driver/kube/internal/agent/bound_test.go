package agent

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
)

func TestOnlyAClaimThatKubernetesHasBoundHereIsMarkedBound(t *testing.T) {
	type change func(*corev1.PersistentVolumeClaim, *corev1.PersistentVolume)
	const unchanged = "as the controller manager leaves it"
	for name, change := range map[string]change{
		unchanged: func(*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {},
		"not yet bound": func(c *corev1.PersistentVolumeClaim, _ *corev1.PersistentVolume) {
			delete(c.Annotations, bindCompletedAnnotation)
		},
		"lost":         func(c *corev1.PersistentVolumeClaim, _ *corev1.PersistentVolume) { c.Status.Phase = corev1.ClaimLost },
		"another's PV": func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) { pv.Spec.ClaimRef.UID = "other" },
		"on another node": func(_ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
			pv.Annotations[NodeAnnotation] = "node2"
		},
	} {
		claim := newClaim("data", "10M")
		claim.Annotations, claim.Spec.VolumeName, claim.Status.Phase = map[string]string{bindCompletedAnnotation: "yes", provisionerAnnotation: "stowage-p"}, "pvc-data.p", corev1.ClaimPending
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pvc-data.p", Annotations: map[string]string{ProvisionedByAnnotation: "stowage-p", NodeAnnotation: "node1"}}}
		pv.Spec.ClaimRef, pv.Spec.Capacity = &corev1.ObjectReference{UID: claim.UID}, corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("16Mi")}
		change(claim, pv)

		f := newFixture(t, backends.OwnNode, succeeding, claim, pv)
		bound := f.withBoundStatus(f.caches.claim("shop/data"))
		if name != unchanged {
			require.Nil(t, bound, name)
			continue
		}
		require.Equal(t, corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, Capacity: pv.Spec.Capacity}, bound.Status)
	}
}
