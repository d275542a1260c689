package swap

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// exceededQuota matches a quota's refusal, which differs from other Forbidden errors only in its message. An error that
// does not match is treated as final.
var exceededQuota = regexp.MustCompile(`is forbidden: exceeded quota: \S+, requested: (\S+), used: `)

// quotaRequest returns the resources that a quota refused, or nil for any other error.
func quotaRequest(err error) corev1.ResourceList {
	if !apierrors.IsForbidden(err) {
		return nil
	}
	match := exceededQuota.FindStringSubmatch(err.Error())
	if match == nil {
		return nil
	}
	request := corev1.ResourceList{}
	for item := range strings.SplitSeq(match[1], ",") {
		name, text, _ := strings.Cut(item, "=")
		amount, err := resource.ParseQuantity(text)
		if err != nil {
			return nil
		}
		request[corev1.ResourceName(name)] = amount
	}
	return request
}

// checkQuotas checks whether a claim that exceeds a quota while the old claim exists would fit once that is deleted.
// The API server names only the first quota that is exceeded, so this reads all of them.
func (s Swap) checkQuotas(ctx context.Context, old, claim *corev1.PersistentVolumeClaim, request corev1.ResourceList) error {
	quotas, err := s.Client.CoreV1().ResourceQuotas(old.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("a quota is full, and cannot be read: %w", err)
	}
	size := *old.Spec.Resources.Requests.Storage()
	needed, freed := usage(claim, *claim.Spec.Resources.Requests.Storage()), usage(old, size)
	if allocated := *old.Status.AllocatedResources.Storage(); allocated.Cmp(size) > 0 {
		freed = usage(old, allocated)
	}
	// Prefer the server's figures, which include any changes by a mutating webhook.
	maps.Copy(needed, request)
	for _, quota := range quotas.Items {
		if !inScope(quota.Spec) {
			continue
		}
		for _, name := range slices.Sorted(maps.Keys(needed)) {
			after := quota.Status.Used[name].DeepCopy()
			after.Sub(freed[name])
			after.Add(needed[name])
			if limit, limited := quota.Spec.Hard[name]; limited && after.Cmp(limit) > 0 {
				return fmt.Errorf("ResourceQuota %s limits %s to %s; raise that to %s", quota.Name, name, &limit, &after)
			}
		}
	}
	return nil
}

// usage returns what a quota counts for a claim of the given size.
func usage(claim *corev1.PersistentVolumeClaim, size resource.Quantity) corev1.ResourceList {
	one := *resource.NewQuantity(1, resource.DecimalSI)
	size.RoundUp(0)
	list := corev1.ResourceList{"count/persistentvolumeclaims": one, corev1.ResourcePersistentVolumeClaims: one, corev1.ResourceRequestsStorage: size}
	class, annotated := claim.Annotations[corev1.BetaStorageClassAnnotation]
	if !annotated && claim.Spec.StorageClassName != nil {
		class = *claim.Spec.StorageClassName
	}
	if class != "" {
		prefix := corev1.ResourceName(class + ".storageclass.storage.k8s.io/")
		list[prefix+corev1.ResourcePersistentVolumeClaims], list[prefix+corev1.ResourceRequestsStorage] = one, size
	}
	return list
}

// inScope reports whether a quota covers a claim with no VolumeAttributesClass, which only CSI volumes have.
func inScope(quota corev1.ResourceQuotaSpec) bool {
	excludes := func(r corev1.ScopedResourceSelectorRequirement) bool {
		return r.ScopeName != corev1.ResourceQuotaScopeVolumeAttributesClass || r.Operator == corev1.ScopeSelectorOpIn || r.Operator == corev1.ScopeSelectorOpExists
	}
	return len(quota.Scopes) == 0 && (quota.ScopeSelector == nil || !slices.ContainsFunc(quota.ScopeSelector.MatchExpressions, excludes))
}
