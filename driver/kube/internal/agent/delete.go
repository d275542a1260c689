package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/driver/flex"
)

// ShouldDelete implements controller.DeletionGuard. It makes one agent responsible for each PV: the one on the volume's
// node, or the leader of a shared pool.
func (p *provisioner) ShouldDelete(ctx context.Context, pv *corev1.PersistentVolume) bool {
	switch {
	case p.poolOfVolume(pv) != p, p.installer != nil && !p.currentState().checked:
		return false
	case pv.Annotations[NodeAnnotation] != "":
		return true
	case !p.isNodeLocal():
		return p.leading.Load()
	}
	// Another provisioner created this PV and did not record its node. Only the node that has the volume may delete it.
	if pv.Status.Phase != corev1.VolumeReleased {
		return false
	}
	_, err := p.describe(ctx, nameToDelete(pv))
	return err == nil
}

// nameToDelete returns the name of a PV's volume. Unlike pvsource.VolumeOf, it also works for other FlexVolume drivers' PVs.
func nameToDelete(pv *corev1.PersistentVolume) string {
	if pv.Spec.CSI != nil {
		return pv.Spec.CSI.VolumeHandle
	}
	return pv.Name
}

// Delete implements controller.Provisioner.
func (p *provisioner) Delete(ctx context.Context, cached *corev1.PersistentVolume) error {
	// Read the PV from the API server. The cache may not yet show that someone has just changed its reclaim policy to
	// Retain.
	pv, err := p.Client.CoreV1().PersistentVolumes().Get(ctx, cached.Name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("confirming that the volume is to go: %w", err)
	}
	if err != nil || pv.UID != cached.UID || pv.Status.Phase != corev1.VolumeReleased ||
		pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
		return &controller.IgnoredError{Reason: "the PV has changed"}
	}
	if _, ours := pv.Annotations[identityAnnotation]; !ours || pv.Spec.FlexVolume == nil && !p.isDriverOf(pv) {
		return errors.New("no flex provisioner made this PV, so its storage is left alone; remove that by hand, and then the PV")
	}

	options := map[string]string{flex.NameKey: nameToDelete(pv)}
	if pv.Spec.FlexVolume != nil {
		maps.Copy(options, pv.Spec.FlexVolume.Options)
	}
	reply, err := p.callWith(ctx, "delete", options)
	if reply.Code == flex.InUse {
		return &controller.VolumeInUseError{Reason: reply.Message}
	}
	p.noteSpaceChanged()
	return err
}
