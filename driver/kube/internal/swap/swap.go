// Package swap gives a claim another volume. Neither a PV's source nor a claim's volume can
// be changed, so both are made anew. Each step can be repeated, and no step lets storage be deleted.
package swap

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"stowage/driver/host"
	"stowage/driver/kube/internal/agent"
)

// Patience is how long Kubernetes' controllers get for their part of a swap.
const Patience = time.Minute

// Swap puts the volume To in the place of From, and takes Claim along, if there is one.
type Swap struct {
	Client kubernetes.Interface
	From   string
	To     *corev1.PersistentVolume

	// Claim is as it is to be made again, but for its volume.
	Claim *corev1.PersistentVolumeClaim

	// Command starts the names of checkpoints, and SavedIn tells the user where the copy of Claim is kept.
	Command, SavedIn string

	// StopsPods and KeepsFrom tell Check that the caller will see to the pods, and will not remove From.
	StopsPods, KeepsFrom bool
}

// IgnoreNotFound is for a step that is done if its object is gone.
func IgnoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// ClaimOf returns the claim that is bound to a volume, or nil.
func ClaimOf(ctx context.Context, client kubernetes.Interface, pv *corev1.PersistentVolume) (*corev1.PersistentVolumeClaim, error) {
	if pv.Spec.ClaimRef == nil {
		return nil, nil
	}
	claim, err := client.CoreV1().PersistentVolumeClaims(pv.Spec.ClaimRef.Namespace).Get(ctx, pv.Spec.ClaimRef.Name, metav1.GetOptions{})
	if err != nil || claim.Spec.VolumeName != pv.Name {
		return nil, IgnoreNotFound(err)
	}
	return claim, nil
}

// SetPolicy changes a volume's reclaim policy, and fails if admission has made another of it.
func (s Swap) SetPolicy(ctx context.Context, volume string, policy corev1.PersistentVolumeReclaimPolicy) error {
	return s.writer().setPolicy(ctx, volume, policy)
}

// target returns the new volume, if an earlier run made it. A run in the
// other direction may have left it released or on its way out, and so unusable.
func (s Swap) target(ctx context.Context) (pv *corev1.PersistentVolume, usable bool, err error) {
	pv, err = s.Client.CoreV1().PersistentVolumes().Get(ctx, s.To.Name, metav1.GetOptions{})
	switch {
	case err != nil:
		return nil, false, IgnoreNotFound(err)
	case pv.Spec.PersistentVolumeSource.String() != s.To.Spec.PersistentVolumeSource.String():
		return nil, false, fmt.Errorf("another volume is already named %s", pv.Name)
	case s.Claim == nil:
		return pv, true, nil
	}
	bound, err := ClaimOf(ctx, s.Client, pv)
	if err != nil {
		return nil, false, err
	}
	ref := pv.Spec.ClaimRef
	ours := ref != nil && ref.Namespace == s.Claim.Namespace && ref.Name == s.Claim.Name
	if bound != nil && !ours {
		return nil, false, fmt.Errorf("%s exists already, and is bound to claim %s/%s", pv.Name, bound.Namespace, bound.Name)
	}
	return pv, ours && (bound != nil && bound.DeletionTimestamp == nil || pv.DeletionTimestamp == nil && ref.UID == ""), nil
}

// CreateVolume makes To, retained and reserved for the claim.
func (s Swap) CreateVolume(ctx context.Context) error {
	there, usable, err := s.target(ctx)
	if err != nil || usable {
		return err
	}
	if there != nil {
		if err := s.RemoveVolume(ctx, there.Name); err != nil {
			return err
		}
	}
	return s.writer().createVolume(ctx, s.newVolume())
}

// MoveClaim deletes the claim and makes it again, and returns once it is bound to To.
func (s Swap) MoveClaim(ctx context.Context) error {
	var overQuota error
	err := Poll(ctx, "claim "+s.Claim.Name+" to bind to "+s.To.Name, func() (bool, error) {
		overQuota = nil
		switch now, err := s.claimNow(ctx); {
		case err != nil:
			return false, err
		case now == nil:
			host.Checkpoint(s.Command + "-claim-deleted")
			err := s.writer().createClaim(ctx, s.newClaim())
			if quotaRequest(err) != nil {
				// A quota counts the old claim until its controller has seen that go.
				overQuota, err = err, nil
			}
			return false, err
		case s.mustDelete(now):
			return false, s.removeClaim(ctx, now)
		case now.Status.Phase != corev1.ClaimBound:
			s.hurryBinding(ctx, now, s.To.Name)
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
func (s Swap) hurryBinding(ctx context.Context, claim *corev1.PersistentVolumeClaim, volume string) {
	pv, err := s.Client.CoreV1().PersistentVolumes().Get(ctx, volume, metav1.GetOptions{})
	halfDone := err == nil && claim.Spec.VolumeName == volume && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID
	if halfDone && !metav1.HasAnnotation(claim.ObjectMeta, bindCompleted) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, bindCompleted, "yes")
		_, _ = s.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	}
}

// claimNow returns what has the claim's name at present, or nil.
func (s Swap) claimNow(ctx context.Context) (*corev1.PersistentVolumeClaim, error) {
	now, err := s.Client.CoreV1().PersistentVolumeClaims(s.Claim.Namespace).Get(ctx, s.Claim.Name, metav1.GetOptions{})
	if err != nil {
		return nil, IgnoreNotFound(err)
	}
	if !slices.Contains([]string{"", s.From, s.To.Name}, now.Spec.VolumeName) {
		return nil, fmt.Errorf("claim %s is now bound to another volume, %s; delete it if that is empty", now.Name, now.Spec.VolumeName)
	}
	return now, nil
}

func (s Swap) mustDelete(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.VolumeName == s.From || claim.Spec.VolumeName == s.To.Name && claim.DeletionTimestamp != nil
}

func (s Swap) removeClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if err := s.checkIdle(ctx, claim); err != nil {
		return err
	}
	if claim.DeletionTimestamp == nil {
		return IgnoreNotFound(s.writer().deleteClaim(ctx, claim))
	}
	return IgnoreNotFound(s.writer().unprotectClaim(ctx, claim))
}

// checkIdle refuses a claim that a pod has, or has had, mounted.
func (s Swap) checkIdle(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	pods, err := s.Client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	started := func(s corev1.ContainerStatus) bool { return s.ContainerID != "" }
	// The kubelet makes a pod's sandbox only once its volumes are mounted.
	hasSandbox := func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionTrue
	}
	for _, pod := range pods.Items {
		switch {
		case !slices.Contains(agent.ClaimsOf(&pod), claim.Name), pod.Status.Phase == corev1.PodSucceeded, pod.Status.Phase == corev1.PodFailed:
		case slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), started):
			return fmt.Errorf("pod %s/%s is running on it; stop that first", pod.Namespace, pod.Name)
		case slices.ContainsFunc(pod.Status.Conditions, hasSandbox):
			return fmt.Errorf("pod %s/%s has it mounted; stop that first", pod.Namespace, pod.Name)
		}
	}
	return nil
}

// RemoveVolume removes only a retained PV that no claim is bound to.
func (s Swap) RemoveVolume(ctx context.Context, name string) error {
	return Poll(ctx, "volume "+name+" to go", func() (bool, error) {
		pv, err := s.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return true, IgnoreNotFound(err)
		}
		if claim, err := ClaimOf(ctx, s.Client, pv); err != nil {
			return false, err
		} else if claim != nil && claim.DeletionTimestamp == nil {
			return false, fmt.Errorf("claim %s/%s has bound to %s meanwhile", claim.Namespace, claim.Name, name)
		}
		if err := s.writer().unprotectVolume(ctx, pv); err != nil || pv.DeletionTimestamp != nil {
			return false, IgnoreNotFound(err)
		}
		return false, IgnoreNotFound(s.writer().deleteVolume(ctx, pv))
	})
}

// Poll repeats a step that races with Kubernetes' controllers. It is quick at first, since a workload may be waiting.
func Poll(ctx context.Context, what string, step func() (done bool, err error)) error {
	pauses := wait.Backoff{Duration: 5 * time.Millisecond, Factor: 1.3, Cap: 200 * time.Millisecond, Steps: math.MaxInt32}
	err := pauses.DelayFunc().Until(ctx, true, true, func(context.Context) (bool, error) {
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
