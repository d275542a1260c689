package agent

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/pool"
)

// whyUnserved explains why no agent is serving a provisioner on the given node, or on any node if that is empty. It
// returns "" if it finds no reason.
func (s *stallCheck) whyUnserved(provisionerName, node string) string {
	kind, isStowage := pvsource.OfProvisioner(provisionerName)
	switch p, name := s.poolNamed(provisionerName), kind.Pool; {
	case !isStowage:
		return ""
	case p == nil:
		return fmt.Sprintf("the agents do not serve the pool %q; install Stowage again with that pool, or use another class", name)
	case p.installer.loadErr != nil:
		return fmt.Sprintf("the file of pool %q is not valid: %v", name, p.installer.loadErr)
	case p.isShared() && s.hasNoLeader(p):
		return fmt.Sprintf("no node can serve the pool %q%s; %s", name, p.labelsClause(), seeDoctor)
	case p.isShared() || node == "":
		return ""
	case s.hasLeft(node):
		return fmt.Sprintf("node %s has left the cluster", node)
	case s.hasNoAgent(node):
		return fmt.Sprintf("no agent is ready on node %s; see its pod in namespace %s", node, s.Namespace)
	}
	return ""
}

func (p *provisioner) labelsClause() string {
	if len(p.nodes) == 0 {
		return ""
	}
	return ", which needs the labels " + labelText(p.nodes)
}

func (s *stallCheck) whyUnbound(claim *corev1.PersistentVolumeClaim) string {
	p, class, selected := s.poolOfClaim(claim), s.caches.classOf(claim), claim.Annotations[selectedNodeAnnotation]
	if reason := s.whyUnserved(s.provisionerOf(claim), ""); reason != "" || class == nil || p == nil || !p.isNodeLocal() {
		return reason // Kubernetes itself reports a missing class
	}
	if err := p.checkCSI(class.Provisioner); err != nil {
		return err.Error()
	}
	if source, _ := p.sourceOf(s.ctx, claim); source.hasNode() {
		if reason := s.whyUnserved(p.Provisioner, source.node); reason != "" {
			return "a clone is made on its source's node, but " + reason
		}
		if selected != "" || !waitsForScheduler(class) {
			return ""
		}
	}
	if selected != "" {
		return s.rescheduleFromDeadNode(p, claim)
	}
	room, err := s.largestByNode(p.pool.Name, pvsource.IsCSI(class.Provisioner))
	if err != nil {
		return ""
	}
	var most int64
	for _, largest := range room {
		most = max(most, largest)
	}
	switch request := requestOf(claim); {
	case len(room) == 0 && p.csi && !pvsource.IsCSI(class.Provisioner):
		return fmt.Sprintf("no node offers the pool %q%s through FlexVolume; if the nodes have no plugin directory, use the class %s; %s", p.pool.Name, p.labelsClause(), pool.CSIClass(p.pool.Name), seeDoctor)
	case len(room) == 0:
		return fmt.Sprintf("no node offers the pool %q%s; %s", p.pool.Name, p.labelsClause(), seeDoctor)
	case request > most:
		return fmt.Sprintf("the claim asks for %s, and the most that any node can give in pool %q is %s; re-create the claim with a smaller size, free some space, or let the pool overcommit",
			claim.Spec.Resources.Requests.Storage(), p.pool.Name, backends.FormatSize(most))
	case !waitsForScheduler(class):
		return "no node has taken the claim: those with room are cordoned, are outside the class's allowedTopologies, or have failed to make it"
	}
	return s.whyPodWaits(claim, room)
}

// rescheduleFromDeadNode returns a claim to the scheduler if its selected node has no working agent. It also deletes
// that node's CSIStorageCapacity, so that the node is not selected again.
func (s *stallCheck) rescheduleFromDeadNode(p *provisioner, claim *corev1.PersistentVolumeClaim) string {
	node := claim.Annotations[selectedNodeAnnotation]
	reason := s.whyUnserved(p.Provisioner, node)
	if reason == "" || s.caches.volume(p.volumeName(claim)) != nil {
		return ""
	}
	// If the node comes back, its agent publishes the object again within a minute.
	_ = s.Client.StorageV1().CSIStorageCapacities(s.Namespace).Delete(s.ctx, backends.Key(node, s.caches.classOf(claim).Name), metav1.DeleteOptions{})
	freed := claim.DeepCopy()
	delete(freed.Annotations, selectedNodeAnnotation)
	if _, err := s.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(s.ctx, freed, metav1.UpdateOptions{}); err != nil {
		return fmt.Sprintf("%s, and the claim cannot be rescheduled: %v", reason, err)
	}
	return reason + ", so the claim is rescheduled to another node"
}

// whyPodWaits looks for a reason in the claim's pod: either it sets nodeName to a node that cannot provision, or
// another of its claims ties it to a node with no room for this one.
func (s *stallCheck) whyPodWaits(claim *corev1.PersistentVolumeClaim, room map[string]int64) string {
	// A claim may wait months for its first pod, so do not list its namespace's pods in every round.
	if !s.oncePer(3*stallCheckPeriod, "tied "+string(claim.UID)) {
		return ""
	}
	pod := s.pendingPodOf(s.ctx, claim)
	if pod == nil {
		return ""
	}
	if node := pod.Spec.NodeName; node != "" && (s.hasNoAgent(node) || s.hasLasted(stallCheckPeriod, "named "+string(claim.UID))) {
		return fmt.Sprintf("pod %s names node %s, which has not taken the claim: it has no agent, no API server for its pods, no room or not the pool; %s", pod.Name, node, seeDoctor)
	}
	for _, name := range ClaimsOf(pod) {
		other := s.caches.claim(pod.Namespace + "/" + name)
		if other == nil {
			continue
		}
		if pv := s.caches.volume(other.Spec.VolumeName); hasNode(pv) && room[pv.Annotations[NodeAnnotation]] < requestOf(claim) {
			node := pv.Annotations[NodeAnnotation]
			return fmt.Sprintf("claim %s ties pod %s to node %s, which can give this one only %s; free some space there or, if it holds nothing you need, delete claim %[1]s and the pod, and re-create them",
				name, pod.Name, node, backends.FormatSize(room[node]))
		}
	}
	return ""
}
