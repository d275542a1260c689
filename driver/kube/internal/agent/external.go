package agent

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/driver/flex"
	"stowage/driver/internal/optionkey"
	"stowage/driver/pool"
)

// ProvisionOptions returns the options that an agent would pass to the driver's provision verb for a claim. The
// volume's name is the claim's spec.volumeName.
func ProvisionOptions(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (map[string]string, error) {
	p := &provisioner{pool: &flex.Pool{}}
	return p.provisionOptions(controller.ProvisionOptions{StorageClass: class, PVName: claim.Spec.VolumeName, PVC: claim})
}

// ClassAllows reports whether a node is within a class's allowedTopologies.
func ClassAllows(class *storagev1.StorageClass, node *corev1.Node) bool { return allows(class, node) }

// ClearProvisioningAnnotations removes the annotations that Kubernetes put on a claim when its volume was provisioned
// or resized.
func ClearProvisioningAnnotations(claim *corev1.PersistentVolumeClaim) {
	for _, key := range []string{provisionerAnnotation, betaProvisionerAnnotation, selectedNodeAnnotation, "volume.kubernetes.io/storage-resizer"} {
		delete(claim.Annotations, key)
	}
}

// SetDefaultFSType sets the filesystem type in options, unless the StorageClass has already set one.
func SetDefaultFSType(options map[string]string, fsType string) {
	if fsType != "" && options[optionkey.FSType] == "" && options["fsType"] == "" {
		options[optionkey.FSType] = fsType
	}
}

// VolumeFor returns the PV that an agent would have created, without its finalizer, for a volume that the caller has
// provisioned itself under the claim's spec.volumeName. nodeLabels become the PV's node affinity. node names the node
// of a node-local volume, and is empty for a shared one.
func VolumeFor(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, poolName string, made flex.Volume, node string, nodeLabels map[string]string) *corev1.PersistentVolume {
	pv := newVolume(pool.Vendor+"/"+poolName, controller.ProvisionOptions{StorageClass: class, PVName: claim.Spec.VolumeName, PVC: claim})
	pv.Annotations[ProvisionedByAnnotation] = class.Provisioner
	if node != "" {
		pv.Annotations[NodeAnnotation] = node
	}
	requireLabels(pv, nodeLabels)
	applyReply(pv, made)
	pv.Spec.StorageClassName = class.Name
	pv.Spec.ClaimRef = &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
	return pv
}
