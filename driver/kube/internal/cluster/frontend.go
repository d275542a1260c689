package cluster

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
)

// FrontEnd is the interface through which the kubelet mounts a PV's volume.
type FrontEnd string

// The front ends.
const (
	Flex FrontEnd = "flex"
	CSI  FrontEnd = "csi"
)

// FrontEndOf returns the front end of a Stowage PV.
func FrontEndOf(pv *corev1.PersistentVolume) FrontEnd {
	if pv.Spec.CSI != nil {
		return CSI
	}
	return Flex
}

// ServesFlex reports whether the node's kubelet can mount the pool's FlexVolumes.
func ServesFlex(p report.Pool) bool { return p.Installed && !p.CSIOnly }

// IsProvisionedIn reports whether a PV was provisioned by a pool's agents, through either front end.
func IsProvisionedIn(pv *corev1.PersistentVolume, poolName string) bool {
	by, isOurs := pvsource.OfProvisioner(pv.Annotations[agent.ProvisionedByAnnotation])
	return isOurs && by.Pool == poolName
}

// KeepingFrontEnd returns the class from which to create a PV that replaces former. A converted claim keeps its old
// class, which names the other front end. So if class is former's own, the result is a copy with former's front end and
// mount options.
func KeepingFrontEnd(class *storagev1.StorageClass, former *corev1.PersistentVolume) *storagev1.StorageClass {
	made, isOurClass := pvsource.OfProvisioner(class.Provisioner)
	source, isOurs := pvsource.Of(former)
	if !isOurClass || !isOurs || class.Name != former.Spec.StorageClassName {
		return class
	}
	class, made.CSI = class.DeepCopy(), source.CSI
	class.Provisioner, class.MountOptions = made.Provisioner(), former.Spec.MountOptions
	return class
}
