package swap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// checkController refuses an object whose controller might react to its deletion in unknown ways. It allows Pods and
// StatefulSets, which checkTemplates covers.
func checkController(what string, object metav1.Object) error {
	ref := metav1.GetControllerOf(object)
	if ref == nil || ref.APIVersion == "v1" && ref.Kind == "Pod" || ref.APIVersion == "apps/v1" && ref.Kind == "StatefulSet" {
		return nil
	}
	return fmt.Errorf("%s is controlled by %s %s, which could make it again with other storage; pause that controller, and remove the owner reference meanwhile", what, ref.Kind, ref.Name)
}

// CheckOwners is the part of Check that stops Claim from being re-created with an owner that no longer exists.
func (s Swap) CheckOwners(ctx context.Context) error { return s.checkOwners(ctx, "its claim", s.Claim) }

// checkOwners runs checkController, and also refuses an object that the garbage collector could delete as soon as it is
// created.
func (s Swap) checkOwners(ctx context.Context, what string, object metav1.Object) error {
	if err := checkController(what, object); err != nil {
		return err
	}
	for _, ref := range object.GetOwnerReferences() {
		owner, err := s.readOwner(ctx, object.GetNamespace(), ref)
		if err != nil {
			return fmt.Errorf("%s is owned by %s %s, which cannot be read: %w", what, ref.Kind, ref.Name, err)
		}
		if owner.UID != ref.UID || owner.DeletionTimestamp != nil {
			return fmt.Errorf("%s is owned by %s %s, which is gone or going, so it could be garbage-collected; remove the owner reference, from the copy in %s if the object is gone",
				what, ref.Kind, ref.Name, s.SavedIn)
		}
	}
	return nil
}

// readOwner returns an owner's metadata, which is empty if the owner does not exist.
func (s Swap) readOwner(ctx context.Context, namespace string, ref metav1.OwnerReference) (metav1.ObjectMeta, error) {
	api := "/api/" + ref.APIVersion
	if strings.Contains(ref.APIVersion, "/") {
		api = "/apis/" + ref.APIVersion
	}
	var served metav1.APIResourceList
	if err := IgnoreNotFound(s.getJSON(ctx, api, &served)); err != nil {
		return metav1.ObjectMeta{}, err
	}
	i := slices.IndexFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Kind == ref.Kind && !strings.Contains(r.Name, "/") })
	if i < 0 {
		return metav1.ObjectMeta{}, errors.New("the cluster has no such kind; remove the owner reference")
	}
	if served.APIResources[i].Namespaced {
		api = path.Join(api, "namespaces", namespace)
	}
	var owner metav1.PartialObjectMetadata
	err := s.getJSON(ctx, path.Join(api, served.APIResources[i].Name, ref.Name), &owner)
	return owner.ObjectMeta, IgnoreNotFound(err)
}

func (s Swap) getJSON(ctx context.Context, location string, into any) error {
	result := s.Client.Discovery().RESTClient().Get().AbsPath(location).SetHeader("Accept", "application/json").Do(ctx)
	if err := result.Error(); err != nil {
		return err
	}
	text, _ := result.Raw() // its error was checked above
	return json.Unmarshal(text, into)
}

// A StatefulSet names its claims TEMPLATE-SET-ORDINAL.
var ordinal = regexp.MustCompile(`-\d+$`)

// checkTemplates checks the template from which a StatefulSet or a pod would re-create the claim, if it did so before
// the swap does. If that claim could not bind to the reserved PV, pods would start on new, empty storage.
func (s Swap) checkTemplates(ctx context.Context) error {
	templates := map[string]corev1.PersistentVolumeClaimSpec{}
	if ref := metav1.GetControllerOf(s.Claim); ref != nil && ref.Kind == "Pod" {
		pod, err := s.Client.CoreV1().Pods(s.Claim.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		for _, v := range pod.Spec.Volumes {
			if v.Ephemeral != nil && pod.Name+"-"+v.Name == s.Claim.Name {
				templates["pod "+pod.Name] = v.Ephemeral.VolumeClaimTemplate.Spec
			}
		}
	}
	if ordinal.MatchString(s.Claim.Name) {
		sets, err := s.Client.AppsV1().StatefulSets(s.Claim.Namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return fmt.Errorf("looking for a StatefulSet that would make its claim again: %w", err)
		}
		for _, set := range sets.Items {
			for _, template := range set.Spec.VolumeClaimTemplates {
				if *set.Spec.Replicas > 0 && template.Name+"-"+set.Name == ordinal.ReplaceAllString(s.Claim.Name, "") {
					templates["StatefulSet "+set.Name] = template.Spec
				}
			}
		}
	}
	for maker, template := range templates {
		if why := mismatch(template, s.To); why != "" {
			return fmt.Errorf("%s could make its claim again with other storage, since its template asks for %s; stop that first", maker, why)
		}
	}
	return nil
}

// mismatch returns what stops a claim from binding to a PV that is reserved for it, or "". Kubernetes ignores the class
// and the selector for a reserved PV.
func mismatch(claim corev1.PersistentVolumeClaimSpec, pv *corev1.PersistentVolume) string {
	for _, mode := range claim.AccessModes {
		if !slices.Contains(pv.Spec.AccessModes, mode) {
			return string(mode)
		}
	}
	switch size, capacity := claim.Resources.Requests.Storage(), pv.Spec.Capacity.Storage(); {
	case claim.VolumeName != "" && claim.VolumeName != pv.Name:
		return "the volume " + claim.VolumeName
	case size.Cmp(*capacity) > 0:
		return fmt.Sprintf("%s, and the volume has %s", size, capacity)
	case claim.VolumeMode != nil && *claim.VolumeMode == corev1.PersistentVolumeBlock:
		return "a raw block volume"
	case claim.VolumeAttributesClassName != nil && *claim.VolumeAttributesClassName != "":
		return "a VolumeAttributesClass"
	}
	return ""
}
