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

// ShouldProvision implements controller.Qualifier. It makes one agent responsible for each claim: the one on the
// selected node, or the leader of a shared pool.
func (p *provisioner) ShouldProvision(ctx context.Context, claim *corev1.PersistentVolumeClaim) bool {
	// Skip a claim whose PV already exists, which the library would count as a failure.
	isMade := p.caches.volume(p.volumeName(claim)) != nil || p.isRecent("made "+string(claim.UID))
	if p.poolOfClaim(claim) != p || isMade || errors.Is(p.checkAvailable(), errStarting) {
		return false
	}
	selected := claim.Annotations[selectedNodeAnnotation]
	if class := p.caches.classOf(claim); selected == "" && class != nil && waitsForScheduler(class) {
		if p.hasPendingPodHere(claim) {
			p.reportSelectionError(claim, "its pod names node "+p.Node, p.selectForPod(ctx, claim, class))
		}
		return false
	}
	if p.isShared() {
		return p.leading.Load()
	}
	// A clone is created on its source's node, whichever node the scheduler selected. The scheduler then finds the
	// claim bound, and places the pod by the PV's node affinity.
	source, err := p.sourceOf(ctx, claim)
	if source.hasNode() {
		return source.node == p.Node
	}
	if err != nil && p.oncePer(retryPeriod, "no source "+string(claim.UID)) {
		p.requeueAfter(claim, retryPeriod) // the source may still be provisioned on this node
	}
	if selected == "" {
		p.reportSelectionError(claim, "node "+p.Node+" cannot take it", p.selectForImmediate(ctx, claim))
	}
	return selected == p.Node
}

// reportSelectionError records an event on a claim if this node could not select itself for it, and retries later.
func (p *provisioner) reportSelectionError(claim *corev1.PersistentVolumeClaim, situation string, err error) {
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		p.decline(claim)
		p.warn(claim, claim.UID, "ProvisioningFailed", p.forKubectl(fmt.Sprintf("%s: %v", situation, err)))
	}
}

// selectForPod selects this node for the claim of a pod that sets nodeName. Such a pod bypasses the scheduler, so
// nothing else would select a node.
func (p *provisioner) selectForPod(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) error {
	if err := p.checkAvailableFor(class.Provisioner); err != nil || p.isRecent("declined "+string(claim.UID)) {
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

// selectForImmediate tries to select this node for a claim whose class has Immediate binding. All agents race to update
// the claim, the API server accepts one update, and the winner then provisions the claim.
func (p *provisioner) selectForImmediate(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	class := p.caches.classOf(claim)
	// Wait for the provisioner annotation: Kubernetes sets it only after it has found no existing PV to bind.
	isAsked := claim.Annotations[provisionerAnnotation] != "" || claim.Annotations[betaProvisionerAnnotation] != ""
	if class == nil || !isAsked || p.checkAvailableFor(class.Provisioner) != nil || p.isRecent("declined "+string(claim.UID)) {
		return nil //nolint:nilerr // a node that cannot serve the class leaves the claim to the others
	}
	// In the DaemonSet, decline a claim that does not fit; reportStalled explains it if no node has room. Elsewhere
	// nothing would explain it, so go on and let the driver refuse.
	if p.DaemonSet != nil && requestOf(claim) > p.currentState().space.Largest {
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
