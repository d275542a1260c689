package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"stowage/driver/pool"
)

const (
	// attachedFinalizer blocks the deletion of a VolumeAttachment while its volume may be attached.
	attachedFinalizer = pool.Vendor + "/attached"

	// volumeAnnotation stores the volume handle on a VolumeAttachment, because a retained PV can be deleted before its
	// volume is detached.
	volumeAnnotation = pool.Vendor + "/volume"
)

func (p *provisioner) pendingAttachmentWork(a *storagev1.VolumeAttachment) string {
	switch {
	case a.Spec.Attacher != pool.CSIDriver(p.pool.Name):
	case a.DeletionTimestamp == nil && !a.Status.Attached:
		return "attach"
	case a.DeletionTimestamp != nil && slices.Contains(a.Finalizers, attachedFinalizer):
		return "detach"
	}
	return ""
}

// syncAttachment attaches or detaches a volume of a pool with `attach: controller`, as external-attacher would. It
// writes a failure into the status, which Kubernetes shows as an event on the pod.
func (p *provisioner) syncAttachment(ctx context.Context, a *storagev1.VolumeAttachment) error {
	controller := p.currentState().controller
	if controller == nil || !p.isResponsibleFor(a.Spec.NodeName) {
		return nil
	}
	act, errorField := p.attach, "attachError"
	if a.DeletionTimestamp != nil {
		act, errorField = p.detach, "detachError"
	}
	err := act(ctx, controller, a)
	if err != nil && ctx.Err() == nil {
		failure := storagev1.VolumeError{Time: metav1.Now(), Message: p.messageOf(err)}
		_ = p.patchAttachment(ctx, a, fields{"status": fields{errorField: failure}}, "status") // the next attempt writes it again
	}
	return err
}

func (p *provisioner) attach(ctx context.Context, controller spec.ControllerServer, a *storagev1.VolumeAttachment) error {
	if a.Spec.Source.PersistentVolumeName == nil {
		return errors.New("only a PersistentVolume can be attached")
	}
	pv := p.caches.volume(*a.Spec.Source.PersistentVolumeName)
	if pv == nil || pv.Spec.CSI == nil || p.poolOfVolume(pv) != p {
		return fmt.Errorf("%s is not a CSI volume that pool %q can give to node %s", *a.Spec.Source.PersistentVolumeName, p.pool.Name, a.Spec.NodeName)
	}
	// Add the finalizer before attaching. The API server refuses a new finalizer once deletion has begun, so every
	// volume that is attached will also be detached.
	err := p.patchAttachment(ctx, a, fields{"metadata": fields{
		"uid": a.UID, "finalizers": []string{attachedFinalizer}, "annotations": fields{volumeAnnotation: pv.Spec.CSI.VolumeHandle},
	}})
	if err != nil {
		return err
	}
	published, err := controller.ControllerPublishVolume(ctx, &spec.ControllerPublishVolumeRequest{
		VolumeId: pv.Spec.CSI.VolumeHandle, NodeId: a.Spec.NodeName, VolumeCapability: capabilityOf(pv), VolumeContext: pv.Spec.CSI.VolumeAttributes,
	})
	if err != nil {
		return err
	}
	return p.patchAttachment(ctx, a, fields{"status": fields{"attached": true, "attachmentMetadata": published.GetPublishContext(), "attachError": nil}}, "status")
}

func (p *provisioner) detach(ctx context.Context, controller spec.ControllerServer, a *storagev1.VolumeAttachment) error {
	_, err := controller.ControllerUnpublishVolume(ctx, &spec.ControllerUnpublishVolumeRequest{VolumeId: a.Annotations[volumeAnnotation], NodeId: a.Spec.NodeName})
	if err != nil {
		return err
	}
	return p.patchAttachment(ctx, a, fields{"metadata": fields{"uid": a.UID, "$deleteFromPrimitiveList/finalizers": []string{attachedFinalizer}}})
}

func (a *agent) patchAttachment(ctx context.Context, attachment *storagev1.VolumeAttachment, patch fields, subresources ...string) error {
	_, err := a.Client.StorageV1().VolumeAttachments().Patch(ctx, attachment.Name, types.StrategicMergePatchType, patch.json(), metav1.PatchOptions{}, subresources...)
	return err
}
