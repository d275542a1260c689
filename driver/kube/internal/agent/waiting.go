package agent

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"stowage/backends"
	"stowage/driver/pool"
)

const (
	// explainPeriod is also how old a claim must be before it counts as waiting.
	explainPeriod = 10 * time.Second

	seeDoctor = "`kubectl stowage doctor` says more"
)

// explainWaiting is the work of one elected agent. It puts a reason on each
// claim and PV that no agent is working on, and that would otherwise have none.
func (a *agent) explainWaiting(ctx context.Context) {
	if !cache.WaitForCacheSync(ctx.Done(), a.caches.synced) {
		return
	}
	for sleep(ctx, explainPeriod, nil); ctx.Err() == nil; sleep(ctx, explainPeriod, nil) {
		a.explain(ctx, a.isFirstIn(3*explainPeriod, "bound claims"))
	}
}

func (a *agent) explain(ctx context.Context, boundToo bool) {
	s := a.newSurvey(ctx)
	for _, claim := range allCached[corev1.PersistentVolumeClaim](a.caches.claims) {
		if claim.Spec.VolumeName != "" || claim.DeletionTimestamp != nil || time.Since(claim.CreationTimestamp.Time) < explainPeriod {
			continue
		}
		if reason := s.whyUnbound(claim); reason != "" {
			a.warn(claim, claim.UID, "ProvisioningStalled", reason)
		}
	}
	for _, pv := range allCached[corev1.PersistentVolume](a.caches.volumes) {
		node := pv.Annotations[NodeAnnotation]
		switch {
		case pv.Status.Phase == corev1.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete:
			// Most are gone by the next round.
			if a.isFirstIn(housekeepingPeriod, "released "+string(pv.UID)) {
				continue
			}
			if reason := s.whyUnserved(pv.Annotations[ProvisionedByAnnotation], node); reason != "" {
				a.warn(pv, pv.UID, "DeletionStalled", reason+"; the data is kept meanwhile, and `kubectl stowage volumes destroy --force` removes only the PV")
			}
		case boundToo && pv.Status.Phase == corev1.VolumeBound && node != "" && pv.Spec.ClaimRef != nil && s.hasLeft(node):
			a.warn(pv.Spec.ClaimRef, pv.Spec.ClaimRef.UID, "NodeGone",
				fmt.Sprintf("the volume is on node %s, which has left the cluster; bring that node back or, to start afresh without the data, delete the claim", node))
		}
	}
}

// whyUnserved says why nobody acts for a provisioner on a node, or on any node if that is empty.
func (s *survey) whyUnserved(provisionerName, node string) string {
	name, isStowage := strings.CutPrefix(provisionerName, pool.Provisioner(""))
	switch p := s.poolNamed(provisionerName); {
	case !isStowage:
		return ""
	case p == nil:
		return fmt.Sprintf("the agents do not serve the pool %q; install Stowage again with that pool, or use another class", name)
	case p.installer.loadErr != nil:
		return fmt.Sprintf("the file of pool %q is not valid: %v", name, p.installer.loadErr)
	case p.isShared() && s.hasNoLeader(p):
		return fmt.Sprintf("no node can serve the pool %q%s; %s", name, p.needs(), seeDoctor)
	case p.isShared() || node == "":
		return ""
	case s.hasLeft(node):
		return fmt.Sprintf("node %s has left the cluster", node)
	case s.hasNoAgent(node):
		return fmt.Sprintf("no agent is ready on node %s; see its pod in namespace %s", node, s.Namespace)
	}
	return ""
}

func (p *provisioner) needs() string {
	if len(p.nodes) == 0 {
		return ""
	}
	return ", which needs the labels " + labelText(p.nodes)
}

func (s *survey) whyUnbound(claim *corev1.PersistentVolumeClaim) string {
	p, class, selected := s.poolOfClaim(claim), s.caches.classOf(claim), claim.Annotations[selectedNodeAnnotation]
	if reason := s.whyUnserved(s.provisionerOf(claim), ""); reason != "" || class == nil || p == nil || !p.isNodeLocal() {
		return reason // Kubernetes itself tells of a missing class
	}
	if source, _ := p.sourceOf(s.ctx, claim); isPlaced(source) {
		if reason := s.whyUnserved(p.Provisioner, source.Annotations[NodeAnnotation]); reason != "" {
			return "a clone is made on its source's node, but " + reason
		}
		if selected != "" || !waitsForScheduler(class) {
			return ""
		}
	}
	if selected != "" {
		return s.freeFromDeadNode(p, claim)
	}
	room, err := s.roomIn(p.pool.Name)
	if err != nil {
		return ""
	}
	var most int64
	for _, largest := range room {
		most = max(most, largest)
	}
	switch request := requestOf(claim); {
	case len(room) == 0:
		return fmt.Sprintf("no node offers the pool %q%s; %s", p.pool.Name, p.needs(), seeDoctor)
	case request > most:
		return fmt.Sprintf("the claim asks for %s, and the most that any node can give in pool %q is %s; make the claim anew with a smaller size, free some space, or let the pool overcommit",
			claim.Spec.Resources.Requests.Storage(), p.pool.Name, backends.FormatSize(most))
	case !waitsForScheduler(class):
		return "no node has taken the claim: those with room are cordoned, are outside the class's allowedTopologies, or have failed to make it"
	}
	return s.whyPodIsTied(claim, room)
}

// freeFromDeadNode gives the scheduler back a claim whose selected node cannot act, and withdraws that node's space.
func (s *survey) freeFromDeadNode(p *provisioner, claim *corev1.PersistentVolumeClaim) string {
	node := claim.Annotations[selectedNodeAnnotation]
	reason := s.whyUnserved(p.Provisioner, node)
	if reason == "" || s.caches.volume(p.volumeName(claim)) != nil {
		return ""
	}
	// The node publishes it again within a minute of its return.
	_ = s.Client.StorageV1().CSIStorageCapacities(s.Namespace).Delete(s.ctx, backends.Key(node, s.caches.classOf(claim).Name), metav1.DeleteOptions{})
	freed := claim.DeepCopy()
	delete(freed.Annotations, selectedNodeAnnotation)
	if _, err := s.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(s.ctx, freed, metav1.UpdateOptions{}); err != nil {
		return fmt.Sprintf("%s, and the claim cannot be handed back: %v", reason, err)
	}
	return reason + ", so the claim is handed back for another node"
}

// whyPodIsTied finds a pod that another of its claims holds to a node with no room for this one.
func (s *survey) whyPodIsTied(claim *corev1.PersistentVolumeClaim, room map[string]int64) string {
	// A claim may wait for its first pod for months, so its namespace's pods are not listed in every round.
	if !s.isFirstIn(3*explainPeriod, "tied "+string(claim.UID)) {
		return ""
	}
	pod := s.unscheduledPodOf(s.ctx, claim)
	if pod == nil {
		return ""
	}
	for _, name := range ClaimsOf(pod) {
		other := s.caches.claim(pod.Namespace + "/" + name)
		if other == nil {
			continue
		}
		if pv := s.caches.volume(other.Spec.VolumeName); isPlaced(pv) && room[pv.Annotations[NodeAnnotation]] < requestOf(claim) {
			node := pv.Annotations[NodeAnnotation]
			return fmt.Sprintf("claim %s ties pod %s to node %s, which can give this one only %s; free some space there or, if it holds nothing you need, delete claim %[1]s and the pod, and make them anew",
				name, pod.Name, node, backends.FormatSize(room[node]))
		}
	}
	return ""
}
