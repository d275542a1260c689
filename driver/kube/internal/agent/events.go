package agent

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"stowage/driver/internal/managed"
)

func newRecorder(ctx context.Context, client kubernetes.Interface, node string) record.EventRecorder {
	// By default all events on one object share a small allowance, which one noisy pool would use up.
	byReason := record.CorrelatorOptions{SpamKeyFunc: func(e *corev1.Event) string { return string(e.InvolvedObject.UID) + e.Reason }}
	events := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(byReason))
	events.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: client.CoreV1().Events("")})
	return events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "stowage", Host: node})
}

// nodeReference names this node as the kubelet does, which is what `kubectl describe node` looks for.
func (a *agent) nodeReference() *corev1.ObjectReference {
	return &corev1.ObjectReference{Kind: "Node", Name: a.Node, UID: types.UID(a.Node)}
}

func (a *agent) warnNode(reason, message string) {
	a.warn(a.nodeReference(), types.UID(a.Node), reason, message)
}

func (a *agent) tellNode(reason, message string) {
	klog.Info(message)
	if a.recorder != nil {
		a.recorder.Event(a.nodeReference(), corev1.EventTypeNormal, reason, message)
	}
}

// warn logs a message and makes an event of it, but does not repeat one within a round of housekeeping.
func (a *agent) warn(object runtime.Object, uid types.UID, reason, message string) {
	if !a.isFirstIn(housekeepingPeriod-settleTime, string(uid)+message) {
		return
	}
	klog.Warning(message)
	if a.recorder != nil {
		a.recorder.Event(object, corev1.EventTypeWarning, reason, message)
	}
}

// advise makes the commands in a driver's message work from kubectl, where there is an agent's pod to run them in.
func (p *provisioner) advise(message string) string {
	if p.installer == nil {
		return message
	}
	return managed.ForKubectl(message, p.Node, p.pool.Name)
}

// reportingClient is the library's. When a quota or an admission rule refuses its
// write to a PV it only logs that, and tries again for ever. This makes an event of it.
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
