package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ShouldProvision implements controller.Qualifier: each claim is the business
// of one process, the selected node's or the leader.
func (p *provisioner) ShouldProvision(ctx context.Context, claim *corev1.PersistentVolumeClaim) bool {
	// The library would count a claim whose PV is made already as a failure.
	isMade := p.caches.volume(p.volumeName(claim)) != nil || p.isRecent("made "+string(claim.UID))
	if p.poolOfClaim(claim) != p || isMade || errors.Is(p.checkOpen(), errStarting) {
		return false
	}
	selected := claim.Annotations[selectedNodeAnnotation]
	if class := p.caches.classOf(claim); selected == "" && class != nil && waitsForScheduler(class) {
		if p.isWantedHere(claim) {
			p.report(claim, "its pod names node "+p.Node, p.selectForPod(ctx, claim, class))
		}
		return false
	}
	if p.isShared() {
		return p.leading.Load()
	}
	// A clone is made where its source is, whichever node the scheduler selected.
	// The scheduler then finds the claim bound, and places the pod by its PV.
	source, err := p.sourceOf(ctx, claim)
	if source.isPlaced() {
		return source.node == p.Node
	}
	if err != nil && p.isFirstIn(retryPeriod, "no source "+string(claim.UID)) {
		p.lookAgain(claim, retryPeriod) // its source may yet be made here
	}
	if selected == "" {
		p.report(claim, "node "+p.Node+" cannot take it", p.volunteer(ctx, claim))
	}
	return selected == p.Node
}

// report puts on a claim why this node could not select itself, and tries again later.
func (p *provisioner) report(claim *corev1.PersistentVolumeClaim, situation string, err error) {
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		p.decline(claim)
		p.warn(claim, claim.UID, "ProvisioningFailed", p.advise(fmt.Sprintf("%s: %v", situation, err)))
	}
}

// selectForPod does the scheduler's part for a pod that sets nodeName, and so never meets the scheduler.
func (p *provisioner) selectForPod(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) error {
	if err := p.checkOpenTo(class.Provisioner); err != nil || p.isRecent("declined "+string(claim.UID)) {
		return err
	}
	node, err := p.ownNode(ctx)
	if err != nil {
		return err
	}
	if !allows(class, node) {
		return fmt.Errorf("that is outside the allowedTopologies of class %s; name another node, or use nodeSelector", class.Name)
	}
	return p.selectThisNode(ctx, claim)
}

// volunteer selects this node for a claim whose class does not wait for the
// scheduler. The API server lets one node's update through, and the changed
// claim then comes back to that node.
func (p *provisioner) volunteer(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	class := p.caches.classOf(claim)
	// Kubernetes first looks for a PV that exists, and names the provisioner only if it finds none.
	isAsked := claim.Annotations[provisionerAnnotation] != "" || claim.Annotations[betaProvisionerAnnotation] != ""
	if class == nil || !isAsked || p.checkOpenTo(class.Provisioner) != nil || p.isRecent("declined "+string(claim.UID)) {
		return nil //nolint:nilerr // a node that is closed to the class leaves the claim to the others
	}
	// Where no node has room, the elected agent says so. Outside the DaemonSet only the driver's refusal can.
	if p.DaemonSet != nil && requestOf(claim) > p.now().space.Largest {
		p.decline(claim)
		return nil
	}
	node, err := p.ownNode(ctx)
	if err != nil {
		return err
	}
	if node.Spec.Unschedulable || !allows(class, node) {
		p.decline(claim)
		return nil
	}
	return p.selectThisNode(ctx, claim)
}

func (a *agent) selectThisNode(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	claim = claim.DeepCopy()
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, selectedNodeAnnotation, a.Node)
	_, err := a.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	return err
}

func waitsForScheduler(class *storagev1.StorageClass) bool {
	return class.VolumeBindingMode != nil && *class.VolumeBindingMode == storagev1.VolumeBindingWaitForFirstConsumer
}

func allows(class *storagev1.StorageClass, node *corev1.Node) bool {
	unmet := func(r corev1.TopologySelectorLabelRequirement) bool {
		return !slices.Contains(r.Values, node.Labels[r.Key])
	}
	return len(class.AllowedTopologies) == 0 || slices.ContainsFunc(class.AllowedTopologies, func(term corev1.TopologySelectorTerm) bool {
		return !slices.ContainsFunc(term.MatchLabelExpressions, unmet)
	})
}
