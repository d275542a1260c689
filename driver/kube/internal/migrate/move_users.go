package migrate

import (
	"context"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
)

// claimUser is a pod that uses a claim, or the pod that a Deployment or StatefulSet would create next. The latter has
// no UID.
type claimUser struct {
	*corev1.Pod
	what string
}

func usesClaim(pod *corev1.Pod, claim string) bool {
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed && slices.Contains(agent.ClaimsOf(pod), claim)
}

// isReplaced reports whether this is an existing pod whose replacement will come from a template. The template then
// decides where it can run, and may have been changed for the move.
func (u claimUser) isReplaced() bool {
	ref := metav1.GetControllerOf(u.Pod)
	return u.UID != "" && (u.DeletionTimestamp != nil || ref != nil && (ref.Kind == statefulSet || u.Labels[appsv1.DefaultDeploymentUniqueLabelKey] != ""))
}

// usersOf returns the pods and workloads that use a claim. It includes workloads that are scaled to zero, since they
// too must be able to start after the move.
func usersOf(ctx context.Context, c *cluster.Cluster, claim *corev1.PersistentVolumeClaim) (users []claimUser, err error) {
	pods, err := c.Client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	deployments, err := c.Client.AppsV1().Deployments(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	sets, err := c.Client.AppsV1().StatefulSets(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for i := range pods.Items {
		users = append(users, claimUser{&pods.Items[i], "pod " + pods.Items[i].Name})
	}
	for _, d := range deployments.Items {
		users = append(users, nextPod(&d, deployment, d.Name, d.Spec.Template))
	}
	for _, set := range sets.Items {
		users = append(users, nextPodOfSet(&set, claim.Name))
	}
	return slices.DeleteFunc(users, func(u claimUser) bool { return !usesClaim(u.Pod, claim.Name) }), nil
}

func nextPod(owner metav1.Object, kind, name string, template corev1.PodTemplateSpec) claimUser {
	ref := metav1.NewControllerRef(owner, appsv1.SchemeGroupVersion.WithKind(kind))
	meta := metav1.ObjectMeta{Name: name, Namespace: owner.GetNamespace(), OwnerReferences: []metav1.OwnerReference{*ref}}
	return claimUser{&corev1.Pod{ObjectMeta: meta, Spec: *template.Spec.DeepCopy()}, kind + " " + owner.GetName()}
}

// nextPodOfSet returns the StatefulSet's pod whose claim template gives the claim's name, TEMPLATE-SET-ORDINAL, or else
// its first pod.
func nextPodOfSet(set *appsv1.StatefulSet, claim string) claimUser {
	ordinal := int(firstOrdinal(set))
	for _, template := range set.Spec.VolumeClaimTemplates {
		suffix, found := strings.CutPrefix(claim, template.Name+"-"+set.Name+"-")
		if n, err := strconv.Atoi(suffix); found && err == nil {
			ordinal = n
		}
	}
	user := nextPod(set, statefulSet, set.Name+"-"+strconv.Itoa(ordinal), set.Spec.Template)
	for _, template := range set.Spec.VolumeClaimTemplates {
		source := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: template.Name + "-" + user.Name}
		user.Spec.Volumes = append(user.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: source}})
	}
	return user
}

func firstOrdinal(set *appsv1.StatefulSet) int32 {
	if set.Spec.Ordinals == nil {
		return 0
	}
	return set.Spec.Ordinals.Start
}
