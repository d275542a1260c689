package provisioner

import (
	"context"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/klog/v2"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/util"
)

// ShouldProvision implements controller.Qualifier: each claim is the business
// of one process, the selected node's or the leader.
func (p *provisioner) ShouldProvision(ctx context.Context, claim *corev1.PersistentVolumeClaim) bool {
	d := p.driverOfClaim(claim)
	if d == nil || !d.isNodeLocal() {
		return d != nil && p.leading.Load()
	}
	// A clone is made where its source is, whichever node the scheduler selected.
	// The scheduler then finds the claim bound, and places the pod by its PV.
	if source, _ := p.sourceOf(ctx, d, claim); source != nil && source.Annotations[NodeAnnotation] != "" {
		return source.Annotations[NodeAnnotation] == p.Node
	}
	if selected := claim.Annotations[selectedNodeAnnotation]; selected != "" {
		return selected == p.Node
	}
	if err := p.volunteer(ctx, claim); err != nil && !apierrors.IsConflict(err) {
		klog.ErrorS(err, "Cannot offer this node to a claim", "claim", klog.KObj(claim))
	}
	return false
}

// volunteer selects this node for a claim whose class does not wait for the
// scheduler. The API server lets one node's update through, and the changed
// claim then comes back to that node.
func (p *provisioner) volunteer(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	class, err := p.classLister().Get(util.GetPersistentVolumeClaimClass(claim))
	if err != nil || waitsForScheduler(class) || p.tooLarge.has(claim.UID) {
		return err
	}
	node, _, err := p.ownNode(ctx)
	if err != nil || node.Spec.Unschedulable || !allows(class, node) {
		return err
	}
	claim = claim.DeepCopy()
	claim.Annotations[selectedNodeAnnotation] = p.Node
	_, err = p.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	return err
}

func (p *provisioner) classLister() storagelisters.StorageClassLister {
	return storagelisters.NewStorageClassLister(p.caches.classes.GetIndexer())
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

// claimSet holds the claims that did not fit here, so that this node leaves
// them to others until the next round of housekeeping.
type claimSet struct{ uids sync.Map }

func (s *claimSet) add(uid types.UID) { s.uids.Store(uid, nil) }
func (s *claimSet) clear()            { s.uids.Clear() }

func (s *claimSet) has(uid types.UID) bool {
	_, found := s.uids.Load(uid)
	return found
}
