// Package pvsource reads and writes the part of a PersistentVolume that names
// its volume, which is either a FlexVolume's or a CSI driver's.
package pvsource

import (
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"stowage/driver/pool"
)

const (
	existingOption = "existing"
	existingPrefix = existingOption + ":"
)

// Source is what a PV of either kind says of its volume.
type Source struct {
	Pool string
	CSI  bool

	// Volume is the driver's name for it, and the handle of a CSI PV. A FlexVolume has
	// its PV's name. Storage that Stowage did not create is "existing:NAME".
	Volume string

	FSType   string
	ReadOnly bool
	Secret   *corev1.SecretReference

	// Options are the others for the driver.
	Options map[string]string
}

// Of reports false for a PV that is not Stowage's.
func Of(pv *corev1.PersistentVolume) (s Source, isStowage bool) {
	if csi := pv.Spec.CSI; csi != nil {
		s = Source{CSI: true, Volume: csi.VolumeHandle, FSType: csi.FSType, ReadOnly: csi.ReadOnly, Secret: csi.NodePublishSecretRef, Options: maps.Clone(csi.VolumeAttributes)}
		s.Pool, isStowage = strings.CutSuffix(csi.Driver, pool.CSIDriver(""))
	} else if flex := pv.Spec.FlexVolume; flex != nil {
		s = Source{Volume: pv.Name, FSType: flex.FSType, ReadOnly: flex.ReadOnly, Secret: flex.SecretRef, Options: maps.Clone(flex.Options)}
		s.Pool, isStowage = strings.CutPrefix(flex.Driver, pool.Vendor+"/")
		if existing := s.Options[existingOption]; existing != "" {
			s.Volume = existingPrefix + existing
			delete(s.Options, existingOption)
		}
	}
	if !isStowage {
		return Source{}, false
	}
	return s, true
}

// Existing returns the storage's own name for a volume that Stowage did not create, and otherwise nothing.
func (s Source) Existing() string {
	if name, isExisting := strings.CutPrefix(s.Volume, existingPrefix); isExisting {
		return name
	}
	return ""
}

// Spec is the reverse of Of. Unless the storage is existing, a FlexVolume's PV must be named s.Volume.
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

// OfProvisioner returns the pool and the kind of the PVs that a provisioner makes. It reports false if that is not Stowage's.
func OfProvisioner(name string) (s Source, isStowage bool) {
	// A pool's name has no dot, but it may start like a provisioner's.
	if poolName, isCSI := strings.CutSuffix(name, pool.CSIDriver("")); isCSI {
		return Source{Pool: poolName, CSI: true}, true
	}
	if poolName, isFlex := strings.CutPrefix(name, pool.Provisioner("")); isFlex {
		return Source{Pool: poolName}, true
	}
	return Source{}, false
}

// Provisioner is the reverse of OfProvisioner.
func (s Source) Provisioner() string {
	if s.CSI {
		return pool.CSIDriver(s.Pool)
	}
	return pool.Provisioner(s.Pool)
}
