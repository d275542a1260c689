package agent

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/driver/flex"
	"stowage/driver/kube/internal/pvsource"
)

// newVolume returns the PV for a claim. It has a CSI source if the class belongs to a pool's CSI driver, and otherwise
// a FlexVolume source.
func newVolume(driver string, o controller.ProvisionOptions) *corev1.PersistentVolume {
	policy := corev1.PersistentVolumeReclaimDelete
	if o.StorageClass.ReclaimPolicy != nil {
		policy = *o.StorageClass.ReclaimPolicy
	}
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: o.PVName, Annotations: map[string]string{CreatedByAnnotation: CreatedBy, identityAnnotation: ""}},
		Spec: corev1.PersistentVolumeSpec{
			PersistentVolumeReclaimPolicy: policy,
			AccessModes:                   o.PVC.Spec.AccessModes,
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: *o.PVC.Spec.Resources.Requests.Storage()},
			PersistentVolumeSource:        corev1.PersistentVolumeSource{FlexVolume: &corev1.FlexPersistentVolumeSource{Driver: driver}},
		},
	}
	if s, _ := pvsource.OfProvisioner(o.StorageClass.Provisioner); s.CSI {
		s.Volume = o.PVName
		pv.Spec.PersistentVolumeSource, pv.Spec.VolumeMode = s.Spec(), o.PVC.Spec.VolumeMode
		if !isBlock(pv.Spec.VolumeMode) {
			pv.Spec.MountOptions = mountOptionsOf(o.StorageClass)
		}
	}
	return pv
}

// applyReply copies to a PV what the driver reported about the new volume: its size, filesystem, labels, annotations
// and topology.
func applyReply(pv *corev1.PersistentVolume, v flex.Volume) {
	if v.Size > 0 {
		pv.Spec.Capacity[corev1.ResourceStorage] = *resource.NewQuantity(v.Size, resource.BinarySI)
	}
	if pv.Spec.CSI != nil {
		pv.Spec.CSI.FSType = v.FSType
	} else {
		pv.Spec.FlexVolume.FSType = v.FSType
	}
	pv.Labels = map[string]string{}
	maps.Copy(pv.Labels, v.Labels)
	maps.Copy(pv.Labels, v.Topology)
	for key, value := range v.Annotations {
		if _, ours := pv.Annotations[key]; !ours {
			pv.Annotations[key] = value
		}
	}
	requireLabels(pv, v.Topology)
}

// requireLabels adds node affinity to a PV, so that its pods run only on nodes that have all of the labels.
func requireLabels(pv *corev1.PersistentVolume, labels map[string]string) {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if pv.Spec.NodeAffinity == nil {
			pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: make([]corev1.NodeSelectorTerm, 1)}}
		}
		term := &pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0]
		term.MatchExpressions = append(term.MatchExpressions, corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{labels[key]}})
	}
}
