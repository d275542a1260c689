package agent

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"

	"stowage/backends"
)

const pendingPods = "status.phase=" + string(corev1.PodPending)

func (a *agent) newPodInformer() cache.SharedIndexInformer {
	informer := coreinformers.NewFilteredPodInformer(a.Client, metav1.NamespaceAll, 0, nil, func(o *metav1.ListOptions) { o.FieldSelector = pendingPods + ",spec.nodeName=" + a.Node })
	// These two calls can fail only after the informer has started.
	_ = informer.SetTransform(a.trim)
	_, _ = informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(object any) {
		pod, _ := object.(*corev1.Pod)
		for _, name := range ClaimsOf(pod) {
			for _, p := range a.pools {
				p.claims.enqueue(pod.Namespace + "/" + name)
			}
		}
	}})
	return informer
}

// ClaimsOf returns the names of a pod's claims, those of its ephemeral volumes included.
func ClaimsOf(pod *corev1.Pod) (names []string) {
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			names = append(names, v.PersistentVolumeClaim.ClaimName)
		} else if v.Ephemeral != nil {
			names = append(names, pod.Name+"-"+v.Name)
		}
	}
	return names
}

// claimVolumes reduces a pod's volumes to references to its claims, which is all that the cache keeps.
func claimVolumes(pod *corev1.Pod) (volumes []corev1.Volume) {
	for _, name := range ClaimsOf(pod) {
		volumes = append(volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}})
	}
	return volumes
}

func uses(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim) bool {
	return pod.Namespace == claim.Namespace && slices.Contains(ClaimsOf(pod), claim.Name)
}

// hasPendingPodHere reports whether a pod that is already assigned to this node is waiting for the claim.
func (a *agent) hasPendingPodHere(claim *corev1.PersistentVolumeClaim) bool {
	return a.caches.pods != nil && slices.ContainsFunc(allCached[corev1.Pod](a.caches.pods), func(pod *corev1.Pod) bool { return uses(pod, claim) })
}

// pendingPodOf returns a pending pod that uses the claim, or nil.
func (a *agent) pendingPodOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) *corev1.Pod {
	pods, err := a.Client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{FieldSelector: pendingPods, ResourceVersion: "0"})
	if err != nil {
		return nil // the callers can do without the pod
	}
	for i := range pods.Items {
		if pod := &pods.Items[i]; uses(pod, claim) {
			return pod
		}
	}
	return nil
}

// checkPodFits asks for a claim to be rescheduled if it fits on this node alone, but not together with its pod's other
// claims. The scheduler checks each claim's capacity separately, and the first claim to bind would tie the pod to this
// node.
func (p *provisioner) checkPodFits(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	space := p.currentState().space
	// neededBy adds up the claims that would reserve space on this pool's filesystem.
	neededBy := func(counts func(*corev1.PersistentVolumeClaim) bool) (total int64, claims int) {
		for _, other := range allCached[corev1.PersistentVolumeClaim](p.caches.claims) {
			if other.Namespace != claim.Namespace || other.Spec.VolumeName != "" || !counts(other) {
				continue
			}
			if its := p.poolOfClaim(other); its != nil && its.preallocates() && its.currentState().space.Device == space.Device && p.caches.volume(its.volumeName(other)) == nil {
				total, claims = total+requestOf(other), claims+1
			}
		}
		return total, claims
	}
	if all, claims := neededBy(func(*corev1.PersistentVolumeClaim) bool { return true }); !p.preallocates() || claims < 2 || all <= space.Free {
		return nil
	}
	pod := p.pendingPodOf(ctx, claim)
	if pod == nil {
		return nil
	}
	needed, claims := neededBy(func(other *corev1.PersistentVolumeClaim) bool { return uses(pod, other) })
	if claims < 2 || needed <= space.Free {
		return nil
	}
	// Withhold only occasionally. Otherwise a pod that fits nowhere would hide this node's capacity from other pods for
	// ever.
	if class := p.caches.classOf(claim); class != nil && p.oncePer(housekeepingPeriod, "crowded "+string(claim.UID)) {
		p.withhold(ctx, class.Name, requestOf(claim))
	}
	return rescheduleError{fmt.Errorf("the %d claims of pod %s need %s together, and node %s has only %s; if no node has that much, ask for less or free some space",
		claims, pod.Name, backends.FormatSize(needed), p.Node, backends.FormatSize(space.Free))}
}

// preallocates reports whether each new volume takes its full size from the pool's free space.
func (p *provisioner) preallocates() bool {
	space := p.currentState().space
	return p.isNodeLocal() && p.installer != nil && p.installer.kind.Block && space.Largest == space.Free
}
