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
