// Package pvsource reads and writes a Stowage PersistentVolume's source, so that callers need not care whether it is a
// FlexVolume or CSI.
package pvsource

import (
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"stowage/driver/pool"
)

const existingOption = "existing"

// ExistingPrefix starts the driver's name for a pre-provisioned volume, which is also its CSI ID.
const ExistingPrefix = existingOption + ":"

// Source is what a FlexVolume or CSI PV says about its volume.
type Source struct {
	Pool string
	CSI  bool

	// Volume is the driver's name for the volume: a CSI PV's handle, or a FlexVolume PV's own name. For a
	// pre-provisioned volume it is "existing:NAME".
	Volume string

	FSType   string
	ReadOnly bool
	Secret   *corev1.SecretReference

	// Options are the remaining options for the driver.
	Options map[string]string
}

// Of returns a PV's source. It reports false for a PV that is not Stowage's.
func Of(pv *corev1.PersistentVolume) (s Source, isStowage bool) {
	if csi := pv.Spec.CSI; csi != nil {
		s = Source{CSI: true, Volume: csi.VolumeHandle, FSType: csi.FSType, ReadOnly: csi.ReadOnly, Secret: csi.NodePublishSecretRef, Options: maps.Clone(csi.VolumeAttributes)}
		s.Pool, isStowage = strings.CutSuffix(csi.Driver, pool.CSIDriver(""))
	} else if flex := pv.Spec.FlexVolume; flex != nil {
		s = Source{Volume: pv.Name, FSType: flex.FSType, ReadOnly: flex.ReadOnly, Secret: flex.SecretRef, Options: maps.Clone(flex.Options)}
		s.Pool, isStowage = strings.CutPrefix(flex.Driver, pool.Vendor+"/")
		if existing := s.Options[existingOption]; existing != "" {
			s.Volume = ExistingPrefix + existing
			delete(s.Options, existingOption)
		}
	}
	if !isStowage {
		return Source{}, false
	}
	return s, true
}

// Existing returns the storage's own name for a pre-provisioned volume, and "" for any other.
func (s Source) Existing() string {
	if name, isExisting := strings.CutPrefix(s.Volume, ExistingPrefix); isExisting {
		return name
	}
	return ""
}

// Spec is the inverse of Of. A FlexVolume PV with this source must be named s.Volume, unless the volume is
// pre-provisioned.
func (s Source) Spec() corev1.PersistentVolumeSource {
	if s.CSI {
		return corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
			Driver: pool.CSIDriver(s.Pool), VolumeHandle: s.Volume, FSType: s.FSType, ReadOnly: s.ReadOnly,
			NodeStageSecretRef: s.Secret, NodePublishSecretRef: s.Secret, VolumeAttributes: maps.Clone(s.Options),
		}}
	}
	options := maps.Clone(s.Options)
	if existing := s.Existing(); existing != "" {
		options = map[string]string{existingOption: existing}
		maps.Copy(options, s.Options)
	}
	return corev1.PersistentVolumeSource{FlexVolume: &corev1.FlexPersistentVolumeSource{
		Driver: pool.Vendor + "/" + s.Pool, FSType: s.FSType, ReadOnly: s.ReadOnly, SecretRef: s.Secret, Options: options,
	}}
}

// OfProvisioner returns the Pool and CSI fields of the PVs that the named provisioner creates. It reports false if the
// provisioner is not Stowage's.
func OfProvisioner(name string) (s Source, isStowage bool) {
	// Test for CSI first. A pool's name may begin with the FlexVolume provisioners' prefix, but it cannot contain a
	// dot.
	if poolName, isCSI := strings.CutSuffix(name, pool.CSIDriver("")); isCSI {
		return Source{Pool: poolName, CSI: true}, true
	}
	if poolName, isFlex := strings.CutPrefix(name, pool.Provisioner("")); isFlex {
		return Source{Pool: poolName}, true
	}
	return Source{}, false
}

// Provisioner is the inverse of OfProvisioner.
func (s Source) Provisioner() string {
	if s.CSI {
		return pool.CSIDriver(s.Pool)
	}
	return pool.Provisioner(s.Pool)
}

// VolumeOf returns the driver's name for the volume of a Stowage PV. For a static CSI PV, that may differ from the PV's name.
func VolumeOf(pv *corev1.PersistentVolume) string {
	s, _ := Of(pv)
	return s.Volume
}

// IsCSI reports whether the named provisioner is the CSI driver of a pool.
func IsCSI(provisioner string) bool {
	s, _ := OfProvisioner(provisioner)
	return s.CSI
}
