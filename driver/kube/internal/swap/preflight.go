package swap

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Check returns anything that would stop the swap from finishing. It checks permissions, and sends the swap's writes as
// dry runs, so it changes nothing.
func (s Swap) Check(ctx context.Context, alsoNeeds ...authorizationv1.ResourceAttributes) error {
	if err := s.checkAccess(ctx, alsoNeeds); err != nil {
		return err
	}
	if s.Claim != nil {
		if err := s.tryClaim(ctx); err != nil {
			return err
		}
	}
	return cmp.Or(s.tryNewVolume(ctx), s.tryOldVolume(ctx))
}

// checkAccess reports all missing permissions at once, whereas a dry run stops at the first.
func (s Swap) checkAccess(ctx context.Context, needs []authorizationv1.ResourceAttributes) error {
	need := func(resource, namespace, name string, verbs ...string) {
		for _, verb := range verbs {
			needs = append(needs, authorizationv1.ResourceAttributes{Verb: verb, Resource: resource, Namespace: namespace, Name: name})
		}
	}
	need("persistentvolumes", "", "", "create")
	need("persistentvolumes", "", s.From, "get", "patch", "update", "delete")
	need("persistentvolumes", "", s.To.Name, "get")
	if s.To.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
		need("persistentvolumes", "", s.To.Name, "patch")
	}
	if s.Claim != nil {
		need("persistentvolumeclaims", s.Claim.Namespace, "", "create")
		need("persistentvolumeclaims", s.Claim.Namespace, s.Claim.Name, "get", "update", "delete")
		need("pods", s.Claim.Namespace, "", "list")
	}
	var missing []string
	for _, n := range needs {
		review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &n}}
		review, err := s.Client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
		if err != nil {
			return fmt.Errorf("asking what you may do: %w", err)
		}
		if !review.Status.Allowed {
			missing = append(missing, strings.TrimSuffix(n.Verb+" "+n.Resource+"/"+n.Name, "/"))
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("you lack permission to %s", strings.Join(missing, ", "))
	}
	return nil
}

func refused(write, name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %s would be refused: %w", write, name, err)
}

// ignoreExists is for a dry run of a create. The API server checks last whether the name is taken, so AlreadyExists
// means that everything else passed.
func ignoreExists(err error) error {
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

func (s Swap) tryClaim(ctx context.Context) error {
	now, err := s.currentClaim(ctx)
	if err != nil || now != nil && !s.mustDelete(now) {
		return err
	}
	claim := s.newClaim()
	err = ignoreExists(s.dryWriter().createClaim(ctx, claim))
	// Quota is the last admission step, so all the others have passed.
	if request := quotaRequest(err); request != nil && now != nil {
		err = s.checkQuotas(ctx, now, claim, request)
	}
	if err != nil {
		return refused("re-creating claim", claim.Name, err)
	}
	if now != nil {
		if err := s.tryRemovingClaim(ctx, now); err != nil {
			return err
		}
	}
	return cmp.Or(s.CheckOwners(ctx), s.checkTemplates(ctx))
}

func (s Swap) tryRemovingClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if !s.StopsPods {
		if err := s.checkIdle(ctx, claim); err != nil {
			return err
		}
	}
	for _, finalizer := range claim.Finalizers {
		if finalizer != claimProtection && finalizer != metav1.FinalizerOrphanDependents {
			return fmt.Errorf("the finalizer %s could keep its claim from being deleted; have its controller release the claim, or remove it", finalizer)
		}
	}
	claim.ResourceVersion = "" // so that a controller's concurrent write does not look like a refusal
	return cmp.Or(
		refused("deleting claim", claim.Name, IgnoreNotFound(s.dryWriter().deleteClaim(ctx, claim))),
		refused("removing the finalizer of claim", claim.Name, IgnoreNotFound(s.dryWriter().unprotectClaim(ctx, claim))),
	)
}

func (s Swap) tryNewVolume(ctx context.Context) error {
	there, usable, err := s.target(ctx)
	if err != nil {
		return err
	}
	if there != nil && !usable {
		if err := s.tryRemovingVolume(ctx, there); err != nil {
			return err
		}
	}
	if !usable {
		if err := s.tryCreatingVolume(ctx); err != nil {
			return err
		}
	}
	policy := s.To.Spec.PersistentVolumeReclaimPolicy
	if policy == corev1.PersistentVolumeReclaimRetain {
		return nil
	}
	// A dry run cannot patch a PV that does not exist yet, so try it on the PV that is being replaced.
	subject := s.From
	if there != nil {
		subject = there.Name
	}
	return refused("restoring the reclaim policy of volume", s.To.Name, IgnoreNotFound(s.dryWriter().setPolicy(ctx, subject, policy)))
}

func (s Swap) tryCreatingVolume(ctx context.Context) error {
	pv := s.newVolume()
	return cmp.Or(refused("creating volume", pv.Name, ignoreExists(s.dryWriter().createVolume(ctx, pv))), s.checkOwners(ctx, "volume "+pv.Name, pv))
}

func (s Swap) tryOldVolume(ctx context.Context) error {
	pv, err := s.Client.CoreV1().PersistentVolumes().Get(ctx, s.From, metav1.GetOptions{})
	if err != nil {
		return IgnoreNotFound(err)
	}
	err = refused("retaining volume", pv.Name, IgnoreNotFound(s.dryWriter().setPolicy(ctx, pv.Name, corev1.PersistentVolumeReclaimRetain)))
	if err != nil || s.KeepsFrom {
		return err
	}
	return cmp.Or(s.tryRemovingVolume(ctx, pv), checkController("volume "+pv.Name, pv))
}

func (s Swap) tryRemovingVolume(ctx context.Context, pv *corev1.PersistentVolume) error {
	pv.ResourceVersion = ""
	return cmp.Or(
		refused("removing the finalizers of volume", pv.Name, IgnoreNotFound(s.dryWriter().unprotectVolume(ctx, pv))),
		refused("deleting volume", pv.Name, IgnoreNotFound(s.dryWriter().deleteVolume(ctx, pv))),
	)
}
