// Package swap rebinds a claim to a different PersistentVolume, for move, convert and adopt. A PV's source and a
// claim's volumeName are immutable, so the objects are deleted and created again. Every step is idempotent, and the PVs
// involved have the reclaim policy Retain throughout, so that no step can cause storage to be deleted.
//
// A caller runs Check, SetPolicy to retain the old PV, CreateVolume, MoveClaim and RemoveVolume, and then restores the
// new PV's policy.
//
// The files:
//
//	swap.go        the steps
//	inplace.go     the variant that replaces only the PV, under the same name
//	writes.go      every API write, real or dry run
//	preflight.go   Check, with owners.go and quota.go
//	metadata.go    restoring a claim that another controller re-created first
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

// Timeout is how long Kubernetes' controllers are given for their part of a swap.
const Timeout = time.Minute

// Swap replaces the PV named From with To, and rebinds Claim if there is one.
type Swap struct {
	Client kubernetes.Interface
	From   string
	To     *corev1.PersistentVolume

	// Claim is the claim as it should be re-created, apart from its volumeName.
	Claim *corev1.PersistentVolumeClaim

	// Command is the prefix for the names of fault-injection checkpoints. SavedIn says, in messages, where the copy of
	// Claim is kept.
	Command, SavedIn string

	// StopsPods tells Check that the caller will stop the claim's pods. KeepsFrom tells it that the caller will not
	// remove From.
	StopsPods, KeepsFrom bool
}

// IgnoreNotFound returns nil for a NotFound error, for a step that is complete if its object is gone.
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

// SetPolicy changes a PV's reclaim policy. It fails if a mutating admission rule stores a different one.
func (s Swap) SetPolicy(ctx context.Context, volume string, policy corev1.PersistentVolumeReclaimPolicy) error {
	return s.writer().setPolicy(ctx, volume, policy)
}

// target returns the new PV, if an earlier run created it. It is not usable if a swap in the opposite direction has
// left it released or being deleted.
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

// CreateVolume creates To, with the reclaim policy Retain and reserved for the claim.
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

// MoveClaim deletes the claim and creates it again, and returns once it is bound to To.
func (s Swap) MoveClaim(ctx context.Context) error {
	var overQuota error
	err := Poll(ctx, "claim "+s.Claim.Name+" to bind to "+s.To.Name, func() (bool, error) {
		overQuota = nil
		switch now, err := s.currentClaim(ctx); {
		case err != nil:
			return false, err
		case now == nil:
			host.Checkpoint(s.Command + "-claim-deleted")
			err := s.writer().createClaim(ctx, s.newClaim())
			if quotaRequest(err) != nil {
				// A quota still counts the old claim until the quota controller sees its deletion, so retry.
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

// hurryBinding completes a binding that Kubernetes has half done. The PV controller often conflicts with its own update
// at that point, and then waits 15 seconds for its next pass. A failure here therefore costs only that delay.
func (s Swap) hurryBinding(ctx context.Context, claim *corev1.PersistentVolumeClaim, volume string) {
	pv, err := s.Client.CoreV1().PersistentVolumes().Get(ctx, volume, metav1.GetOptions{})
	halfDone := err == nil && claim.Spec.VolumeName == volume && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID
	if halfDone && !metav1.HasAnnotation(claim.ObjectMeta, bindCompleted) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, bindCompleted, "yes")
		_, _ = s.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	}
}

// currentClaim returns the claim that now has Claim's name, or nil.
func (s Swap) currentClaim(ctx context.Context) (*corev1.PersistentVolumeClaim, error) {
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

// checkIdle refuses a claim that an unfinished pod has mounted, or has had mounted.
func (s Swap) checkIdle(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	pods, err := s.Client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	started := func(s corev1.ContainerStatus) bool { return s.ContainerID != "" }
	// The kubelet creates a pod's sandbox only after its volumes are mounted.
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

// RemoveVolume deletes a PV, and keeps its storage by first setting Retain. It refuses a PV that a claim is bound to.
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

// Poll repeats a step until it is done, and retries conflicts with Kubernetes' controllers. The interval starts short,
// since a stopped workload may be waiting.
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
