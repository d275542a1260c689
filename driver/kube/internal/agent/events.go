package agent

import (
	"context"

	corev1 "k8s.io/api/core/v1"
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
	// Rate-limit events by object and reason. By default all of the Node's events share one small budget, which one
	// noisy pool would use up.
	byReason := record.CorrelatorOptions{SpamKeyFunc: func(e *corev1.Event) string { return string(e.InvolvedObject.UID) + e.Reason }}
	events := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(byReason))
	events.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: client.CoreV1().Events("")})
	return events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "stowage", Host: node})
}

// nodeReference refers to this node with its name as its UID, as the kubelet does. `kubectl describe node` looks for
// events in that form.
func (a *agent) nodeReference() *corev1.ObjectReference {
	return &corev1.ObjectReference{Kind: "Node", Name: a.Node, UID: types.UID(a.Node)}
}

func (a *agent) warnNode(reason, message string) {
	a.warn(a.nodeReference(), types.UID(a.Node), reason, message)
}

func (a *agent) recordNodeEvent(reason, message string) {
	klog.Info(message)
	if a.recorder != nil {
		a.recorder.Event(a.nodeReference(), corev1.EventTypeNormal, reason, message)
	}
}

// warn logs a message and records it as a Warning event. It drops a repeat of the same message within one round of
// housekeeping.
func (a *agent) warn(object runtime.Object, uid types.UID, reason, message string) {
	if !a.oncePer(housekeepingPeriod-settleTime, string(uid)+message) {
		return
	}
	klog.Warning(message)
	if a.recorder != nil {
		a.recorder.Event(object, corev1.EventTypeWarning, reason, message)
	}
}

// forKubectl rewrites the stowage commands that a driver's message suggests as `kubectl stowage` commands. Those run in
// an agent's pod, so outside the DaemonSet the message is left as it is.
func (p *provisioner) forKubectl(message string) string {
	if p.installer == nil {
		return message
	}
	return managed.ForKubectl(message, p.Node, p.pool.Name)
}
