package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
)

var errClaimGone = errors.New("the claim has been deleted meanwhile")

// putHold stops pods from starting on a PV, by setting its claimRef's UID to one that no claim has. The kubelet reads
// the PV from the API server before each mount, and refuses that mismatch. Kubernetes also marks the claim Lost, which
// the scheduler refuses. Unlike deleting the claim, a hold can be undone while a pod is still running.
//
// The same write sets the reclaim policy to Retain, because Kubernetes will mark the PV Released.
func putHold(pv *corev1.PersistentVolume, hold types.UID) {
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.ClaimRef.UID = corev1.PersistentVolumeReclaimRetain, hold
}

// tryHolding sends the update that holds a PV as a dry run. It checks that admission keeps the hold, the reclaim policy
// and the annotation with the command's state.
func tryHolding(ctx context.Context, c *cluster.Cluster, held *corev1.PersistentVolume, annotation string) error {
	pv, err := c.Client.CoreV1().PersistentVolumes().Update(ctx, held, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
	if err == nil && (pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain || !cluster.RefersTo(pv, held.Spec.ClaimRef.UID) || pv.Annotations[annotation] == "") {
		err = errors.New("a mutating admission rule undoes it")
	}
	if err != nil {
		return fmt.Errorf("holding PV %s would be refused: %w", held.Name, err)
	}
	return nil
}

// awaitClaim waits for a claim to reach a phase. It annotates the claim meanwhile, because the PV controller would
// otherwise not look at it until its next periodic sync.
func awaitClaim(ctx context.Context, c *cluster.Cluster, claim *corev1.PersistentVolumeClaim, phase corev1.PersistentVolumeClaimPhase) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	// Each annotation can make the controller's own update conflict, so leave it more time after each one.
	pause, next := 50*time.Millisecond, time.Now()
	return swap.Poll(ctx, fmt.Sprintf("claim %s to be %s", claim.Name, phase), func() (bool, error) {
		now, err := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Get(ctx, claim.Name, metav1.GetOptions{})
		if err != nil || now.Spec.VolumeName != claim.Spec.VolumeName {
			return false, cmp.Or(swap.IgnoreNotFound(err), errClaimGone)
		}
		if now.Status.Phase == phase || time.Now().Before(next) {
			return now.Status.Phase == phase, nil
		}
		pause, next = 2*pause, time.Now().Add(pause)
		return false, annotateClaim(ctx, c, claim, fmt.Sprintf(`"held by kubectl stowage at %s"`, time.Now().UTC().Format(time.RFC3339Nano)))
	})
}

// awaitRebound waits for a claim to be Bound after its hold is lifted, and removes awaitClaim's annotation.
func awaitRebound(ctx context.Context, c *cluster.Cluster, claim *corev1.PersistentVolumeClaim) error {
	if err := awaitClaim(ctx, c, claim, corev1.ClaimBound); err != nil {
		return err
	}
	return annotateClaim(ctx, c, claim, "null")
}

// annotateClaim sets the claim's move annotation. value is JSON, and "null" removes it.
func annotateClaim(ctx context.Context, c *cluster.Cluster, claim *corev1.PersistentVolumeClaim, value string) error {
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %s}}}`, cluster.MoveKey, value)
	_, err := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Patch(ctx, claim.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return swap.IgnoreNotFound(err)
}

// errNotBound means that it is too early to restore a PV's reclaim policy. While the PV is not Bound, Delete would take
// effect.
var errNotBound = errors.New("not yet bound")

// onceBound repeats a change to a PV for as long as it returns errNotBound.
func onceBound(ctx context.Context, volume string, change func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	return swap.Poll(ctx, "PV "+volume+" to be bound", func() (bool, error) {
		if err := change(ctx); !errors.Is(err, errNotBound) {
			return true, err
		}
		return false, nil
	})
}

// awaitUnmounted waits until the drivers report no mount of the volume for which counts is true. Waiting for pods is
// not enough: one that was force-deleted keeps running for a while after its object has gone.
func awaitUnmounted(ctx context.Context, c *cluster.Cluster, l Location, counts func(dir string) bool, logf func(format string, args ...any)) error {
	const pause = 100 * time.Millisecond
	if l.Dir != "" {
		return nil
	}
	scope := *c
	if scope.Pool = l.Pool; !l.Shared {
		scope.Node = l.Node
	}
	for lastLogged := ""; ; time.Sleep(pause) {
		reports, err := scope.QueryNodes(ctx, report.Mounts)
		if ctx.Err() != nil && lastLogged != "" {
			return fmt.Errorf("%s is still mounted", lastLogged)
		}
		if failures := cluster.FailuresIn(reports); err != nil || len(failures) > 0 {
			return cmp.Or(err, fmt.Errorf("cannot tell whether its volume is still mounted: %w", cluster.Incomplete(failures)))
		}
		mount := mountOf(l, reports, counts)
		if mount == "" {
			return nil
		}
		if mount != lastLogged {
			lastLogged = mount
			logf("waiting for %s to be unmounted", mount)
		}
	}
}

// isJobMount reports whether dir is the read-only mount of one of the driver's own jobs, such as this move's copy.
func (l Location) isJobMount(dir string) bool { return strings.Contains(dir, "/"+l.Pool+"/jobs/") }

// isStaging reports whether dir is the kubelet's staging mount of a volume, through which no pod writes.
func isStaging(dir string) bool { return strings.Contains(dir, "/plugins/kubernetes.io/") }

func mountOf(l Location, reports []cluster.NodeResult, counts func(dir string) bool) string {
	for _, a := range reports {
		for _, p := range a.Pools {
			for _, v := range p.Volumes {
				for _, mount := range v.Mounts {
					if v.Name == l.Volume && counts(mount.Dir) {
						return mount.Dir + " on " + a.Name
					}
				}
			}
		}
	}
	return ""
}
