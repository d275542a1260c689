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

// frontEndOf returns the front end of a Stowage PV.
func frontEndOf(pv *corev1.PersistentVolume) FrontEnd {
	if pv.Spec.CSI != nil {
		return CSI
	}
	return Flex
}

// isCSI reports whether a class's provisioner is a pool's CSI driver.
func isCSI(class *storagev1.StorageClass) bool {
	made, _ := pvsource.OfProvisioner(class.Provisioner)
	return made.CSI
}

// servesFlex reports whether the node's kubelet can mount the pool's FlexVolumes.
func servesFlex(p report.Pool) bool { return p.Installed && !p.CSIOnly }

// volumeHandle returns the driver's name for a PV's volume. For a static CSI PV, that may differ from the PV's name.
func volumeHandle(pv *corev1.PersistentVolume) string {
	source, _ := pvsource.Of(pv)
	return source.Volume
}

// isProvisionedIn reports whether a PV was provisioned by a pool's agents, through either front end.
func isProvisionedIn(pv *corev1.PersistentVolume, poolName string) bool {
	by, isOurs := pvsource.OfProvisioner(pv.Annotations[agent.ProvisionedByAnnotation])
	return isOurs && by.Pool == poolName
}

// keepingFrontEnd returns the class from which to create a PV that replaces former. A converted claim keeps its old
// class, which names the other front end. So if class is former's own, the result is a copy with former's front end and
// mount options.
func keepingFrontEnd(class *storagev1.StorageClass, former *corev1.PersistentVolume) *storagev1.StorageClass {
	made, isOurClass := pvsource.OfProvisioner(class.Provisioner)
	source, isOurs := pvsource.Of(former)
	if !isOurClass || !isOurs || class.Name != former.Spec.StorageClassName {
		return class
	}
	class, made.CSI = class.DeepCopy(), source.CSI
	class.Provisioner, class.MountOptions = made.Provisioner(), former.Spec.MountOptions
	return class
}
