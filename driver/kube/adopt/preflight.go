package adopt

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

// preflight returns what would keep swap from finishing. It changes nothing.
func (c Cluster) preflight(ctx context.Context, m move) error {
	if err := c.checkAccess(ctx, m); err != nil {
		return err
	}
	if m.claim != nil {
		if err := c.tryClaim(ctx, m); err != nil {
			return err
		}
	}
	return cmp.Or(c.tryNewVolume(ctx, m), c.tryOldVolume(ctx, m))
}

// checkAccess names every missing permission at once, where a dry run stops at the first.
func (c Cluster) checkAccess(ctx context.Context, m move) error {
	var needs []authorizationv1.ResourceAttributes
	need := func(resource, namespace, name string, verbs ...string) {
		for _, verb := range verbs {
			needs = append(needs, authorizationv1.ResourceAttributes{Verb: verb, Resource: resource, Namespace: namespace, Name: name})
		}
	}
	need("persistentvolumes", "", "", "create")
	need("persistentvolumes", "", m.from, "get", "patch", "update", "delete")
	need("persistentvolumes", "", m.to.Name, "get")
	if m.to.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
		need("persistentvolumes", "", m.to.Name, "patch")
	}
	if m.claim != nil {
		need("persistentvolumeclaims", m.claim.Namespace, "", "create")
		need("persistentvolumeclaims", m.claim.Namespace, m.claim.Name, "get", "update", "delete")
		need("pods", m.claim.Namespace, "", "list")
	}
	var missing []string
	for _, n := range needs {
		review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &n}}
		review, err := c.Client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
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

// ignoreExists is for a dry run of a create. The server looks at whether the
// name is taken last, so that error means that all else has passed.
func ignoreExists(err error) error {
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

func (c Cluster) tryClaim(ctx context.Context, m move) error {
	now, err := c.claimNow(ctx, m)
	if err != nil || now != nil && !m.mustDelete(now) {
		return err
	}
	claim := m.newClaim()
	err = ignoreExists(c.dryWriter().createClaim(ctx, claim))
	// Quotas are the last step of admission, so the others have passed.
	if request := quotaRequest(err); request != nil && now != nil {
		err = c.checkQuotas(ctx, now, request)
	}
	if err != nil {
		return refused("re-creating claim", claim.Name, err)
	}
	if now != nil {
		if err := c.tryRemovingClaim(ctx, now); err != nil {
			return err
		}
	}
	return cmp.Or(c.checkOwners(ctx, "its claim", claim), c.checkTemplates(ctx, m))
}

func (c Cluster) tryRemovingClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if err := c.checkIdle(ctx, claim); err != nil {
		return err
	}
	for _, finalizer := range claim.Finalizers {
		if finalizer != claimProtection && finalizer != metav1.FinalizerOrphanDependents {
			return fmt.Errorf("the finalizer %s could keep its claim from being deleted; have its controller release the claim, or remove it", finalizer)
		}
	}
	claim.ResourceVersion = "" // a controller's write meanwhile is no refusal
	return cmp.Or(
		refused("deleting claim", claim.Name, ignoreNotFound(c.dryWriter().deleteClaim(ctx, claim))),
		refused("removing the finalizer of claim", claim.Name, ignoreNotFound(c.dryWriter().unprotectClaim(ctx, claim))),
	)
}

func (c Cluster) tryNewVolume(ctx context.Context, m move) error {
	there, usable, err := c.target(ctx, m)
	if err != nil {
		return err
	}
	if there != nil && !usable {
		if err := c.tryRemovingVolume(ctx, there); err != nil {
			return err
		}
	}
	if !usable {
		pv := m.newVolume()
		if err := cmp.Or(refused("creating volume", pv.Name, ignoreExists(c.dryWriter().createVolume(ctx, pv))), c.checkOwners(ctx, "volume "+pv.Name, pv)); err != nil {
			return err
		}
	}
	policy := m.to.Spec.PersistentVolumeReclaimPolicy
	if policy == corev1.PersistentVolumeReclaimRetain {
		return nil
	}
	// No dry run can change a volume that does not exist yet, so the one that it replaces stands in.
	subject := m.from
	if there != nil {
		subject = there.Name
	}
	return refused("restoring the reclaim policy of volume", m.to.Name, ignoreNotFound(c.dryWriter().setPolicy(ctx, subject, policy)))
}

func (c Cluster) tryOldVolume(ctx context.Context, m move) error {
	pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, m.from, metav1.GetOptions{})
	if err != nil {
		return ignoreNotFound(err)
	}
	return cmp.Or(
		refused("retaining volume", pv.Name, ignoreNotFound(c.dryWriter().setPolicy(ctx, pv.Name, corev1.PersistentVolumeReclaimRetain))),
		c.tryRemovingVolume(ctx, pv),
		checkController("volume "+pv.Name, pv),
	)
}

func (c Cluster) tryRemovingVolume(ctx context.Context, pv *corev1.PersistentVolume) error {
	pv.ResourceVersion = ""
	return cmp.Or(
		refused("removing the finalizers of volume", pv.Name, ignoreNotFound(c.dryWriter().unprotectVolume(ctx, pv))),
		refused("deleting volume", pv.Name, ignoreNotFound(c.dryWriter().deleteVolume(ctx, pv))),
	)
}
