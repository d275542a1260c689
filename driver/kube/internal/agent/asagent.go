package agent

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/driver/flex"
)

// OptionsFor returns those that an agent would pass to provision, for a volume of the name that the claim asks for.
func OptionsFor(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (map[string]string, error) {
	p := &provisioner{pool: &flex.Pool{}}
	return p.provisionOptions(controller.ProvisionOptions{StorageClass: class, PVName: claim.Spec.VolumeName, PVC: claim})
}

// ClassAllows reports whether a node is within a class's allowedTopologies.
func ClassAllows(class *storagev1.StorageClass, node *corev1.Node) bool { return allows(class, node) }

// ForgetPlacement removes from a claim what Kubernetes noted when its volume was provisioned.
func ForgetPlacement(claim *corev1.PersistentVolumeClaim) {
	for _, key := range []string{provisionerAnnotation, betaProvisionerAnnotation, selectedNodeAnnotation, "volume.kubernetes.io/storage-resizer"} {
		delete(claim.Annotations, key)
	}
}

// KeepFilesystem gives options a filesystem, unless their class has named one.
func KeepFilesystem(options map[string]string, fsType string) {
	if fsType != "" && options[fsTypeKey] == "" && options["fsType"] == "" {
		options[fsTypeKey] = fsType
	}
}
