package agent

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

// reportingClient wraps the client that is given to the provisioner library, and turns a refused write to a PV into an
// event. When a quota or an admission rule refuses one, the library only logs it and retries for ever.
type reportingClient struct {
	kubernetes.Interface
	agent *agent
}

func (c reportingClient) CoreV1() typedcorev1.CoreV1Interface {
	return reportingCore{c.Interface.CoreV1(), c.agent}
}

type reportingCore struct {
	typedcorev1.CoreV1Interface
	agent *agent
}

func (c reportingCore) PersistentVolumes() typedcorev1.PersistentVolumeInterface {
	return reportingVolumes{c.CoreV1Interface.PersistentVolumes(), c.agent}
}

type reportingVolumes struct {
	typedcorev1.PersistentVolumeInterface
	agent *agent
}

func (v reportingVolumes) Create(ctx context.Context, pv *corev1.PersistentVolume, o metav1.CreateOptions) (*corev1.PersistentVolume, error) {
	created, err := v.PersistentVolumeInterface.Create(ctx, pv, o)
	if claim := pv.Spec.ClaimRef; err != nil && !apierrors.IsAlreadyExists(err) {
		v.agent.metrics.operations.PersistentVolumeClaimProvisionFailedTotal.WithLabelValues(pv.Spec.StorageClassName, "").Inc()
		v.agent.warn(claim, claim.UID, "ProvisioningFailed", "the volume is made, but its PersistentVolume cannot be created, and is tried again: "+err.Error())
	}
	if err == nil && v.agent.DaemonSet != nil {
		v.agent.markVolumeBound(ctx, created)
	}
	return created, err
}

func (v reportingVolumes) Delete(ctx context.Context, name string, o metav1.DeleteOptions) error {
	err := v.PersistentVolumeInterface.Delete(ctx, name, o)
	v.report(name, "VolumeFailedDelete", "the volume is removed, but its PersistentVolume cannot be deleted", err)
	return err
}

func (v reportingVolumes) Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, o metav1.PatchOptions, subresources ...string) (*corev1.PersistentVolume, error) {
	patched, err := v.PersistentVolumeInterface.Patch(ctx, name, kind, patch, o, subresources...)
	v.report(name, "VolumeFailedUpdate", "the provisioner's finalizer cannot be changed", err)
	return patched, err
}

func (v reportingVolumes) report(name, reason, what string, err error) {
	if pv := v.agent.caches.volume(name); pv != nil && err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		v.agent.warn(pv, pv.UID, reason, what+", and is tried again: "+err.Error())
	}
}
