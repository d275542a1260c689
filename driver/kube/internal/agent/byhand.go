package agent

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/driver/flex"
	"stowage/driver/pool"
)

// VolumeFor returns the PV that an agent would have made, less its finalizer, for a volume that
// something else has provisioned under the name that the claim asks for. Its pods
// need nodeLabels. node holds a node-local volume, and is empty for a shared one.
func VolumeFor(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, poolName string, made flex.Volume, node string, nodeLabels map[string]string) *corev1.PersistentVolume {
	pv := newVolume(pool.Vendor+"/"+poolName, controller.ProvisionOptions{StorageClass: class, PVName: claim.Spec.VolumeName, PVC: claim})
	pv.Annotations[ProvisionedByAnnotation] = class.Provisioner
	if node != "" {
		pv.Annotations[NodeAnnotation] = node
	}
	requireLabels(pv, nodeLabels)
	fillIn(pv, made)
	pv.Spec.StorageClassName = class.Name
	pv.Spec.ClaimRef = &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
	return pv
}
