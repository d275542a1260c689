package adopt

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"stowage/driver/host"
)

const patience = time.Minute

// swap puts a volume in the place of another, and moves the claim, if there is
// one. Neither a PV's source nor a claim's volume can be changed, so both are
// made anew. Each step can be repeated, and no step lets storage be deleted.
func (c Cluster) swap(ctx context.Context, from string, to *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := ignoreNotFound(c.setPolicy(ctx, from, corev1.PersistentVolumeReclaimRetain)); err != nil {
		return err
	}
	host.Checkpoint("adopt-retained")
	if err := c.createVolume(ctx, to, claim); err != nil {
		return err
	}
	host.Checkpoint("adopt-volume-created")
	if claim != nil {
		if err := c.moveClaim(ctx, claim, from, to.Name); err != nil {
			return err
		}
	}
	host.Checkpoint("adopt-claim-moved")
	return c.removeVolume(ctx, from)
}

func (c Cluster) setPolicy(ctx context.Context, volume string, policy corev1.PersistentVolumeReclaimPolicy) error {
	patch := fmt.Appendf(nil, `{"spec": {"persistentVolumeReclaimPolicy": %q}}`, policy)
	_, err := c.Client.CoreV1().PersistentVolumes().Patch(ctx, volume, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// anew returns an object's metadata without what the server and its controllers added.
func anew(m metav1.ObjectMeta) metav1.ObjectMeta {
	annotations := maps.Clone(m.Annotations)
	for _, key := range []string{"pv.kubernetes.io/bind-completed", "pv.kubernetes.io/bound-by-controller"} {
		delete(annotations, key)
	}
	return metav1.ObjectMeta{Name: m.Name, Namespace: m.Namespace, Labels: m.Labels, Annotations: annotations, OwnerReferences: m.OwnerReferences}
}

// createVolume reserves it for the claim's name. Should a StatefulSet make the
// claim again before we do, that one binds to it too, and not to new storage.
func (c Cluster) createVolume(ctx context.Context, template *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) error {
	pv := &corev1.PersistentVolume{ObjectMeta: anew(template.ObjectMeta), Spec: *template.Spec.DeepCopy()}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	if claim != nil {
		pv.Spec.ClaimRef = &corev1.ObjectReference{Kind: "PersistentVolumeClaim", APIVersion: "v1", Namespace: claim.Namespace, Name: claim.Name}
	}
	volumes := c.Client.CoreV1().PersistentVolumes()
	_, err := volumes.Create(ctx, pv, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		return err
	}
	there, err := volumes.Get(ctx, pv.Name, metav1.GetOptions{})
	switch {
	case err != nil:
		return err
	case there.Spec.PersistentVolumeSource.String() != pv.Spec.PersistentVolumeSource.String():
		return fmt.Errorf("another volume is already named %s", pv.Name)
	case claim == nil:
		return nil
	}
	// A run in the other direction may have left it released, or on its way out.
	if bound, err := c.claimOf(ctx, there); bound != nil && bound.DeletionTimestamp == nil || err != nil {
		return err
	}
	if there.DeletionTimestamp == nil && there.Spec.ClaimRef != nil && there.Spec.ClaimRef.UID == "" {
		return nil
	}
	if err := c.removeVolume(ctx, pv.Name); err != nil {
		return err
	}
	_, err = volumes.Create(ctx, pv, metav1.CreateOptions{})
	return err
}

func (c Cluster) moveClaim(ctx context.Context, template *corev1.PersistentVolumeClaim, from, to string) error {
	claims := c.Client.CoreV1().PersistentVolumeClaims(template.Namespace)
	return poll(ctx, "claim "+template.Name+" to bind to "+to, func() (bool, error) {
		switch now, err := claims.Get(ctx, template.Name, metav1.GetOptions{}); {
		case apierrors.IsNotFound(err):
			host.Checkpoint("adopt-claim-deleted")
			claim := &corev1.PersistentVolumeClaim{ObjectMeta: anew(template.ObjectMeta), Spec: *template.Spec.DeepCopy()}
			claim.Spec.VolumeName = to
			_, err := claims.Create(ctx, claim, metav1.CreateOptions{})
			return false, err
		case err != nil:
			return false, err
		case now.Spec.VolumeName == from || now.Spec.VolumeName == to && now.DeletionTimestamp != nil:
			return false, c.removeClaim(ctx, now)
		case now.Spec.VolumeName != to && now.Spec.VolumeName != "":
			return false, fmt.Errorf("claim %s is now bound to another volume, %s; delete it if that is empty", now.Name, now.Spec.VolumeName)
		default:
			return now.Status.Phase == corev1.ClaimBound, nil
		}
	})
}

// removeClaim lifts the protection that a pod gives it, for pods that are only waiting to start.
func (c Cluster) removeClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if err := c.checkIdle(ctx, claim); err != nil {
		return err
	}
	claims := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace)
	if claim.DeletionTimestamp == nil {
		return ignoreNotFound(claims.Delete(ctx, claim.Name, *metav1.NewPreconditionDeleteOptions(string(claim.UID))))
	}
	claim.Finalizers = slices.DeleteFunc(claim.Finalizers, func(f string) bool { return f == "kubernetes.io/pvc-protection" })
	_, err := claims.Update(ctx, claim, metav1.UpdateOptions{})
	return ignoreNotFound(err)
}

// checkIdle refuses a claim that a pod has, or has had, mounted.
func (c Cluster) checkIdle(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if claim == nil {
		return nil
	}
	pods, err := c.Client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	started := func(s corev1.ContainerStatus) bool { return s.ContainerID != "" }
	for _, pod := range pods.Items {
		uses := slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
			return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim.Name || v.Ephemeral != nil && pod.Name+"-"+v.Name == claim.Name
		})
		ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
		if uses && !ended && slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), started) {
			return fmt.Errorf("pod %s/%s is running on it; stop that first", pod.Namespace, pod.Name)
		}
	}
	return nil
}

// removeVolume removes only a retained PV that no claim is bound to. Its
// finalizers are those of a provisioner that may be long gone.
func (c Cluster) removeVolume(ctx context.Context, name string) error {
	volumes := c.Client.CoreV1().PersistentVolumes()
	return poll(ctx, "volume "+name+" to go", func() (bool, error) {
		pv, err := volumes.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return true, ignoreNotFound(err)
		}
		if claim, err := c.claimOf(ctx, pv); err != nil {
			return false, err
		} else if claim != nil && claim.DeletionTimestamp == nil {
			return false, fmt.Errorf("claim %s/%s has bound to %s meanwhile", claim.Namespace, claim.Name, name)
		}
		pv.Finalizers, pv.Spec.PersistentVolumeReclaimPolicy = nil, corev1.PersistentVolumeReclaimRetain
		if pv, err = volumes.Update(ctx, pv, metav1.UpdateOptions{}); err != nil {
			return false, ignoreNotFound(err)
		}
		return false, ignoreNotFound(volumes.Delete(ctx, name, *metav1.NewPreconditionDeleteOptions(string(pv.UID))))
	})
}

// poll repeats a step that races with Kubernetes' controllers.
func poll(ctx context.Context, what string, step func() (done bool, err error)) error {
	err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(context.Context) (bool, error) {
		done, err := step()
		if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
			return false, nil
		}
		return done, err
	})
	if wait.Interrupted(err) {
		return fmt.Errorf("gave up waiting for %s; `kubectl describe` shows why", what)
	}
	return err
}
