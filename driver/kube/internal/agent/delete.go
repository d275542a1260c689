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

// ShouldDelete implements controller.DeletionGuard.
func (p *provisioner) ShouldDelete(ctx context.Context, pv *corev1.PersistentVolume) bool {
	switch {
	case p.poolOfVolume(pv) != p, p.installer != nil && !p.now().checked:
		return false
	case pv.Annotations[NodeAnnotation] != "":
		return true
	case !p.isNodeLocal():
		return p.leading.Load()
	}
	// Another provisioner made it, and did not say where. Only the node that has it may answer.
	if pv.Status.Phase != corev1.VolumeReleased {
		return false
	}
	_, err := p.describe(ctx, nameToDelete(pv))
	return err == nil
}

// nameToDelete is not driverName, since the PV may be another FlexVolume driver's.
func nameToDelete(pv *corev1.PersistentVolume) string {
	if pv.Spec.CSI != nil {
		return pv.Spec.CSI.VolumeHandle
	}
	return pv.Name
}

// Delete implements controller.Provisioner.
func (p *provisioner) Delete(ctx context.Context, cached *corev1.PersistentVolume) error {
	// The cache may be behind someone who has just saved the volume with Retain.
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
