package cluster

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

	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
)

var errClaimGone = errors.New("the claim has been deleted meanwhile")

// putHold keeps pods from starting on a PV, by giving its claimRef the uid of no claim. Before each mount the kubelet reads
// the PV from the API server and refuses that. Kubernetes then marks the claim Lost, which the scheduler refuses too.
// Unlike deleting the claim, this can be taken back under a running pod. The PV is retained in the same write, since Kubernetes will call it released.
func putHold(pv *corev1.PersistentVolume, hold types.UID) {
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.ClaimRef.UID = corev1.PersistentVolumeReclaimRetain, hold
}

// refersTo reports whether a PV's claimRef has the uid of a claim, or of a hold.
func refersTo(pv *corev1.PersistentVolume, uid types.UID) bool {
	return pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == uid
}

// tryHolding sends a held PV, which has its state in an annotation, as a dry run.
func (c *Cluster) tryHolding(ctx context.Context, held *corev1.PersistentVolume, annotation string) error {
	pv, err := c.Client.CoreV1().PersistentVolumes().Update(ctx, held, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
	if err == nil && (pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain || !refersTo(pv, held.Spec.ClaimRef.UID) || pv.Annotations[annotation] == "") {
		err = errors.New("a mutating admission rule undoes it")
	}
	if err != nil {
		return fmt.Errorf("holding PV %s would be refused: %w", held.Name, err)
	}
	return nil
}

// awaitClaim changes a claim until it has the phase, or Kubernetes would look at it again only at its next round.
func (c *Cluster) awaitClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim, phase corev1.PersistentVolumeClaimPhase) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Patience)
	defer cancel()
	// Each change can make the controller's own write fail, so it gets longer for each attempt.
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
		return false, c.annotateClaim(ctx, claim, fmt.Sprintf(`"held by kubectl stowage at %s"`, time.Now().UTC().Format(time.RFC3339Nano)))
	})
}

// awaitRebound is for a claim whose hold has been lifted. It removes what awaitClaim has left on it.
func (c *Cluster) awaitRebound(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if err := c.awaitClaim(ctx, claim, corev1.ClaimBound); err != nil {
		return err
	}
	return c.annotateClaim(ctx, claim, "null")
}

// annotateClaim takes JSON.
func (c *Cluster) annotateClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim, value string) error {
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %s}}}`, moveKey, value)
	_, err := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Patch(ctx, claim.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return swap.IgnoreNotFound(err)
}

// errNotBound is for a change that gives a PV its policy back too early, when Delete could take effect.
var errNotBound = errors.New("not yet bound")

// onceBound repeats a change to a PV for as long as it returns errNotBound.
func onceBound(ctx context.Context, volume string, change func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Patience)
	defer cancel()
	return swap.Poll(ctx, "PV "+volume+" to be bound", func() (bool, error) {
		if err := change(ctx); !errors.Is(err, errNotBound) {
			return true, err
		}
		return false, nil
	})
}

// awaitUnmounted asks the drivers, since a pod that was deleted by force runs on for a while after its object has gone.
// counts chooses the mounts to wait for.
func (c *Cluster) awaitUnmounted(ctx context.Context, l Location, counts func(dir string) bool, say func(format string, args ...any)) error {
	const pause = 100 * time.Millisecond
	if l.Dir != "" {
		return nil
	}
	holders := *c
	if holders.Pool = l.Pool; !l.Shared {
		holders.Node = l.Node
	}
	for said := ""; ; time.Sleep(pause) {
		answers, err := holders.askAll(ctx, report.Mounts)
		if ctx.Err() != nil && said != "" {
			return fmt.Errorf("%s is still mounted", said)
		}
		if failures := failuresIn(answers); err != nil || len(failures) > 0 {
			return cmp.Or(err, fmt.Errorf("cannot tell whether its volume is still mounted: %w", Listing{Failures: failures}.Err()))
		}
		mount := mountOf(l, answers, counts)
		if mount == "" {
			return nil
		}
		if mount != said {
			said = mount
			say("waiting for %s to be unmounted", mount)
		}
	}
}

// isJobs is true of the read-only mount of one of the driver's own copies.
func (l Location) isJobs(dir string) bool { return strings.Contains(dir, "/"+l.Pool+"/jobs/") }

// isStaging is true of the kubelet's own mount of a volume, through which no pod writes.
func isStaging(dir string) bool { return strings.Contains(dir, "/plugins/kubernetes.io/") }

func mountOf(l Location, answers []answer, counts func(dir string) bool) string {
	for _, a := range answers {
		for _, p := range a.Pools {
			for _, v := range p.Volumes {
				for _, mount := range v.Mounts {
					if v.Name == l.Volume && counts(mount.Dir) {
						return mount.Dir + " on " + a.name
					}
				}
			}
		}
	}
	return ""
}
