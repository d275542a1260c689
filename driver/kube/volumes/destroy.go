package volumes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/provisioner"
	"stowage/driver/pool"
)

// Outcome says what Destroy did with one volume.
type Outcome string

// The outcomes.
const (
	Destroyed Outcome = "destroyed"
	Missing   Outcome = "missing"
	Forgotten Outcome = "forgotten" // the PV is deleted, but the data remains on a node with no agent
	Failed    Outcome = "failed"
)

// Result is Destroy's result for one volume.
type Result struct {
	Name    string  `json:"name"`
	Outcome Outcome `json:"outcome"`
	Error   string  `json:"error,omitempty"`
}

// Results is the report of `volumes destroy`.
type Results []Result

// Print writes a table.
func (results Results) Print(w io.Writer) {
	fmt.Fprintln(w, "NAME\tOUTCOME")
	for _, r := range results {
		if r.Error != "" {
			r.Error = ": " + r.Error
		}
		commandline.Printf(w, "%s\t%s%s\n", r.Name, r.Outcome, r.Error)
	}
}

// Err returns an error that counts the failures, or nil if there were none.
func (results Results) Err() error {
	var failed int
	for _, r := range results {
		if r.Outcome == Failed {
			failed++
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d volumes failed", failed, len(results))
	}
	return nil
}

// Destroy deletes volumes with their data, and returns a result for each name, in order. With force, a volume whose
// node or agent is gone has only its PV deleted.
func (c Cluster) Destroy(ctx context.Context, names []string, force bool) Results {
	isUnserved := c.unserved(ctx)
	return inParallel(names, func(name string) Result {
		var pv *corev1.PersistentVolume
		var outcome Outcome
		// The update conflicts if the PV has changed since it was checked, for example by being bound. It is then
		// checked again.
		err := retry.RetryOnConflict(retry.DefaultBackoff, func() (err error) {
			if pv, err = c.get(ctx, name); err == nil {
				outcome, err = c.markForDeletion(ctx, pv, force)
			}
			return err
		})
		if apierrors.IsNotFound(err) {
			return Result{Name: name, Outcome: Missing}
		}
		if err == nil {
			outcome, err = c.awaitOutcome(ctx, pv, outcome, force, isUnserved(pv))
		}
		if err != nil {
			return Result{Name: name, Outcome: Failed, Error: err.Error()}
		}
		return Result{Name: name, Outcome: outcome}
	})
}

// markForDeletion makes a PV Released with the reclaim policy Delete, so that its provisioner deletes it.
func (c Cluster) markForDeletion(ctx context.Context, pv *corev1.PersistentVolume, force bool) (Outcome, error) {
	if err := c.checkUnclaimed(ctx, pv); err != nil {
		return Failed, err
	}
	if pv.Annotations[provisioner.ProvisionedByAnnotation] == "" {
		return Failed, errors.New("no provisioner made it, so none will remove it; remove it with `stowage rm` or the storage's own tools, and then delete the PV")
	}
	if node := pv.Annotations[provisioner.NodeAnnotation]; node != "" {
		switch _, err := c.Client.CoreV1().Nodes().Get(ctx, node, metav1.GetOptions{}); {
		case apierrors.IsNotFound(err) && force:
			return Forgotten, c.forget(ctx, pv)
		case apierrors.IsNotFound(err):
			return Failed, fmt.Errorf("its node %s has left the cluster, with the data; bring it back, or pass --force to remove only the PV", node)
		case err != nil:
			return Failed, fmt.Errorf("cannot tell whether its node %s is there: %w", node, err)
		}
	}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	if pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID == "" {
		// Refer to a claim that does not exist. Kubernetes then marks the PV Released, and binds it to no other claim.
		pv.Spec.ClaimRef = &corev1.ObjectReference{Kind: "PersistentVolumeClaim", APIVersion: "v1", Namespace: pool.Vendor, Name: "destroyed", UID: uuid.NewUUID()}
	}
	_, err := c.Client.CoreV1().PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{})
	return Destroyed, err
}

// checkUnclaimed refuses a PV that is bound or reserved. It looks up the claim, because the PV's phase lags behind both
// binding and release.
func (c Cluster) checkUnclaimed(ctx context.Context, pv *corev1.PersistentVolume) error {
	ref := pv.Spec.ClaimRef
	if ref == nil {
		return nil
	}
	switch claim, err := c.Client.CoreV1().PersistentVolumeClaims(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{}); {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil:
		return fmt.Errorf("cannot tell whether it is bound: %w", err)
	case ref.UID == "" || ref.UID == claim.UID || claim.Spec.VolumeName == pv.Name:
		return fmt.Errorf("it is bound to claim %s/%s; delete that first", ref.Namespace, ref.Name)
	}
	return nil
}

// forget deletes a PV and leaves its data. It sets Retain first, so that the data stays even if the node comes back at
// that moment.
func (c Cluster) forget(ctx context.Context, pv *corev1.PersistentVolume) error {
	pv.Finalizers = nil
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	pv, err := c.Client.CoreV1().PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{})
	if err != nil {
		return err
	}
	err = c.Client.CoreV1().PersistentVolumes().Delete(ctx, pv.Name, *metav1.NewPreconditionDeleteOptions(string(pv.UID)))
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// unserved returns a function that reports whether a PV is Stowage's and has no agent to delete it. If the user may not
// list the agents, that function is always false.
func (c Cluster) unserved(ctx context.Context) func(*corev1.PersistentVolume) bool {
	installation := cluster.Cluster{Client: c.Client}
	err := installation.Find(ctx)
	return func(pv *corev1.PersistentVolume) bool {
		by, isStowage := pvsource.OfProvisioner(pv.Annotations[provisioner.ProvisionedByAnnotation])
		return isStowage && (err == nil || errors.Is(err, cluster.ErrNoAgents)) && !installation.Serves(by.Pool, pv.Annotations[provisioner.NodeAnnotation])
	}
}

// awaitOutcome waits for a PV to be deleted. If no agent serves it, it waits only briefly, in case a provisioner is
// running outside the DaemonSet.
func (c Cluster) awaitOutcome(ctx context.Context, pv *corev1.PersistentVolume, expected Outcome, force, isUnserved bool) (Outcome, error) {
	const timeout = 5 * time.Second
	if !isUnserved || expected != Destroyed {
		return expected, c.awaitGone(ctx, pv)
	}
	shortCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if c.awaitGone(shortCtx, pv) == nil {
		return Destroyed, nil
	}
	if !force {
		return Failed, errors.New("no agent runs for its pool and node; it is removed once Stowage is installed there again, or pass --force to remove only the PV")
	}
	return Forgotten, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		pv, err := c.get(ctx, pv.Name)
		if err != nil {
			return err
		}
		if err := c.checkUnclaimed(ctx, pv); err != nil {
			return err
		}
		return c.forget(ctx, pv)
	})
}

func (c Cluster) awaitGone(ctx context.Context, pv *corev1.PersistentVolume) error {
	const pause = 250 * time.Millisecond
	err := wait.PollUntilContextCancel(ctx, pause, true, func(ctx context.Context) (bool, error) {
		now, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, pv.Name, metav1.GetOptions{})
		return apierrors.IsNotFound(err) || err == nil && now.UID != pv.UID, nil
	})
	if err != nil {
		return fmt.Errorf("its provisioner has not removed it yet, and will once it can; `kubectl describe pv %s` shows any error", pv.Name)
	}
	return nil
}
