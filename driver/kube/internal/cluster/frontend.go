package cluster

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
)

// FrontEnd is how the kubelet reaches a PV's volume.
type FrontEnd string

// The front ends.
const (
	Flex FrontEnd = "flex"
	CSI  FrontEnd = "csi"
)

func frontEndOf(pv *corev1.PersistentVolume) FrontEnd {
	if pv.Spec.CSI != nil {
		return CSI
	}
	return Flex
}

func isCSI(class *storagev1.StorageClass) bool {
	made, _ := pvsource.OfProvisioner(class.Provisioner)
	return made.CSI
}

func servesFlex(p report.Pool) bool { return p.Installed && !p.CSIOnly }

// nameInDriver is that of a PV's volume. A CSI PV that was written by hand need not have it as its own.
func nameInDriver(pv *corev1.PersistentVolume) string {
	source, _ := pvsource.Of(pv)
	return source.Volume
}

// isProvisionedIn reports whether a pool's agents answer for a PV, through either front end.
func isProvisionedIn(pv *corev1.PersistentVolume, poolName string) bool {
	by, isOurs := pvsource.OfProvisioner(pv.Annotations[agent.ProvisionedByAnnotation])
	return isOurs && by.Pool == poolName
}

// keepingFrontEnd returns the class with which to make a PV that succeeds former. A converted claim keeps its
// class, so if that is still the class, the new PV has the former's front end and mount options.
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
