package adopt

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"stowage/driver/host"
)

const patience = time.Minute

// move puts one volume in the place of another, and takes the claim along, if there is one.
type move struct {
	from  string
	to    *corev1.PersistentVolume
	claim *corev1.PersistentVolumeClaim
}

// swap carries out a move. Neither a PV's source nor a claim's volume can be
// changed, so both are made anew. Each step can be repeated, and no step lets
// storage be deleted.
func (c Cluster) swap(ctx context.Context, m move) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := ignoreNotFound(c.writer().setPolicy(ctx, m.from, corev1.PersistentVolumeReclaimRetain)); err != nil {
		return err
	}
	host.Checkpoint("adopt-retained")
	if err := c.createVolume(ctx, m); err != nil {
		return err
	}
	host.Checkpoint("adopt-volume-created")
	if m.claim != nil {
		if err := c.moveClaim(ctx, m); err != nil {
			return fmt.Errorf("the claim is not yet bound to %s, which is retained and reserved for it: %w", m.to.Name, err)
		}
	}
	host.Checkpoint("adopt-claim-moved")
	if err := c.removeVolume(ctx, m.from); err != nil || m.to.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return err
	}
	// Only now that it is bound, or the policy Delete could take effect.
	return c.writer().setPolicy(ctx, m.to.Name, m.to.Spec.PersistentVolumeReclaimPolicy)
}

// target returns the move's new volume, if an earlier run made it. A run in the
// other direction may have left it released or on its way out, and so unusable.
func (c Cluster) target(ctx context.Context, m move) (pv *corev1.PersistentVolume, usable bool, err error) {
	pv, err = c.Client.CoreV1().PersistentVolumes().Get(ctx, m.to.Name, metav1.GetOptions{})
	switch {
	case err != nil:
		return nil, false, ignoreNotFound(err)
	case pv.Spec.PersistentVolumeSource.String() != m.to.Spec.PersistentVolumeSource.String():
		return nil, false, fmt.Errorf("another volume is already named %s", pv.Name)
	case m.claim == nil:
		return pv, true, nil
	}
	bound, err := c.claimOf(ctx, pv)
	if err != nil {
		return nil, false, err
	}
	ref := pv.Spec.ClaimRef
	ours := ref != nil && ref.Namespace == m.claim.Namespace && ref.Name == m.claim.Name
	if bound != nil && !ours {
		return nil, false, fmt.Errorf("%s exists already, and is bound to claim %s/%s", pv.Name, bound.Namespace, bound.Name)
	}
	return pv, ours && (bound != nil && bound.DeletionTimestamp == nil || pv.DeletionTimestamp == nil && ref.UID == ""), nil
}

func (c Cluster) createVolume(ctx context.Context, m move) error {
	there, usable, err := c.target(ctx, m)
	if err != nil || usable {
		return err
	}
	if there != nil {
		if err := c.removeVolume(ctx, there.Name); err != nil {
			return err
		}
	}
	return c.writer().createVolume(ctx, m.newVolume())
}

func (c Cluster) moveClaim(ctx context.Context, m move) error {
	var overQuota error
	err := poll(ctx, "claim "+m.claim.Name+" to bind to "+m.to.Name, func() (bool, error) {
		overQuota = nil
		switch now, err := c.claimNow(ctx, m); {
		case err != nil:
			return false, err
		case now == nil:
			host.Checkpoint("adopt-claim-deleted")
			err := c.writer().createClaim(ctx, m.newClaim())
			if quotaRequest(err) != nil {
				// A quota counts the old claim until its controller has seen that go.
				overQuota, err = err, nil
			}
			return false, err
		case m.mustDelete(now):
			return false, c.removeClaim(ctx, now)
		case now.Status.Phase != corev1.ClaimBound:
			c.hurryBinding(ctx, now, m.to.Name)
			return false, nil
		default:
			return true, nil
		}
	})
	if err != nil && overQuota != nil {
		return overQuota
	}
	return err
}

// hurryBinding takes the next step of a binding that Kubernetes has half done.
// Its controller often loses a race with itself there, and then waits for its
// next pass, 15 seconds on. So a failure here costs only that time.
func (c Cluster) hurryBinding(ctx context.Context, claim *corev1.PersistentVolumeClaim, volume string) {
	pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, volume, metav1.GetOptions{})
	halfDone := err == nil && claim.Spec.VolumeName == volume && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID
	if halfDone && !metav1.HasAnnotation(claim.ObjectMeta, bindCompleted) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, bindCompleted, "yes")
		_, _ = c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	}
}

// claimNow returns what has the claim's name at present, or nil.
func (c Cluster) claimNow(ctx context.Context, m move) (*corev1.PersistentVolumeClaim, error) {
	now, err := c.Client.CoreV1().PersistentVolumeClaims(m.claim.Namespace).Get(ctx, m.claim.Name, metav1.GetOptions{})
	if err != nil {
		return nil, ignoreNotFound(err)
	}
	if !slices.Contains([]string{"", m.from, m.to.Name}, now.Spec.VolumeName) {
		return nil, fmt.Errorf("claim %s is now bound to another volume, %s; delete it if that is empty", now.Name, now.Spec.VolumeName)
	}
	return now, nil
}

func (m move) mustDelete(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.VolumeName == m.from || claim.Spec.VolumeName == m.to.Name && claim.DeletionTimestamp != nil
}

func (c Cluster) removeClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if err := c.checkIdle(ctx, claim); err != nil {
		return err
	}
	if claim.DeletionTimestamp == nil {
		return ignoreNotFound(c.writer().deleteClaim(ctx, claim))
	}
	return ignoreNotFound(c.writer().unprotectClaim(ctx, claim))
}

// checkIdle refuses a claim that a pod has, or has had, mounted.
func (c Cluster) checkIdle(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	pods, err := c.Client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	started := func(s corev1.ContainerStatus) bool { return s.ContainerID != "" }
	// The kubelet makes a pod's sandbox only once its volumes are mounted.
	hasSandbox := func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionTrue
	}
	for _, pod := range pods.Items {
		uses := slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
			return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim.Name || v.Ephemeral != nil && pod.Name+"-"+v.Name == claim.Name
		})
		switch {
		case !uses, pod.Status.Phase == corev1.PodSucceeded, pod.Status.Phase == corev1.PodFailed:
		case slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), started):
			return fmt.Errorf("pod %s/%s is running on it; stop that first", pod.Namespace, pod.Name)
		case slices.ContainsFunc(pod.Status.Conditions, hasSandbox):
			return fmt.Errorf("pod %s/%s has it mounted; stop that first", pod.Namespace, pod.Name)
		}
	}
	return nil
}

// removeVolume removes only a retained PV that no claim is bound to.
func (c Cluster) removeVolume(ctx context.Context, name string) error {
	return poll(ctx, "volume "+name+" to go", func() (bool, error) {
		pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return true, ignoreNotFound(err)
		}
		if claim, err := c.claimOf(ctx, pv); err != nil {
			return false, err
		} else if claim != nil && claim.DeletionTimestamp == nil {
			return false, fmt.Errorf("claim %s/%s has bound to %s meanwhile", claim.Namespace, claim.Name, name)
		}
		if err := c.writer().unprotectVolume(ctx, pv); err != nil || pv.DeletionTimestamp != nil {
			return false, ignoreNotFound(err)
		}
		return false, ignoreNotFound(c.writer().deleteVolume(ctx, pv))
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
