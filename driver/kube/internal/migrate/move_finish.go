package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/flex"
	"stowage/driver/host"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/swap"
)

// finishTimeout limits finishOrRollBack. It is only a fallback: each wait has its own limit, and a driver has its
// pool's timeout.
const finishTimeout = 15 * time.Minute

// finishOrRollBack ends a move from whatever step it has reached, even after Ctrl-C. It decides from the cluster's
// state and from whether the copy still exists, and reports whether the claim was switched.
func (m *move) finishOrRollBack(ctx context.Context) (switched bool, err error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
	defer cancel()
	// This write changes the resourceVersion, so a commit that is still in flight can no longer succeed.
	err = m.update(ctx, unchanged)
	var target *corev1.PersistentVolume
	if err == nil {
		target, err = m.destinationPV(ctx)
	}
	if switched = m.Switched || hasBeenBound(target); err == nil && !switched && m.Copy != nil && m.holds(m.source) {
		switched, err = m.hasCopy(ctx)
	}
	if err == nil && switched {
		err = m.finish(ctx, target)
	} else if err == nil {
		err = m.rollBack(ctx)
	}
	if err == nil || errors.Is(err, errTakenOver) {
		return switched, err
	}
	// Give up ownership, which only saves the next run its wait in takeOver.
	_, _ = updateRecord(ctx, m.Cluster, m.source.Name, m.Run, func(_ *corev1.PersistentVolume, r *moveRecord) error { r.Run = ""; return nil })
	return switched, fmt.Errorf("%w; the move is unfinished, and the same command resumes it", err)
}

// destinationPV returns the new PV, or nil if it does not exist.
func (m *move) destinationPV(ctx context.Context) (*corev1.PersistentVolume, error) {
	pv, err := m.Client.CoreV1().PersistentVolumes().Get(ctx, m.To.Volume, metav1.GetOptions{})
	if err != nil {
		return nil, swap.IgnoreNotFound(err)
	}
	return pv, nil
}

// hasCopy reports whether the destination volume exists. For a resumed move it asks the driver, because the volume or
// its node may have been lost since the earlier run.
func (m *move) hasCopy(ctx context.Context) (bool, error) {
	if !m.resumed {
		return true, nil
	}
	if _, err := m.Client.CoreV1().Nodes().Get(ctx, m.To.Node, metav1.GetOptions{}); err != nil {
		return false, swap.IgnoreNotFound(err)
	}
	ctx, cancel := context.WithTimeout(ctx, m.Timeout)
	defer cancel()
	volumes, err := cluster.Call[[]report.Volume](ctx, m.Cluster, m.To.Node, m.To.Pool, "ls", "--quick", "-o=json")
	if err != nil {
		return false, fmt.Errorf("cannot tell whether the copy is still in %s; bring that back or, if the node is gone for good, delete it: %w", m.To, err)
	}
	return slices.ContainsFunc(volumes, func(v report.Volume) bool { return v.Name == m.To.Volume }), nil
}

// hasBeenBound reports whether the new PV is more than just reserved. If so, it may hold writes that the source lacks,
// and the move must not be rolled back.
func hasBeenBound(target *corev1.PersistentVolume) bool {
	return target != nil && (target.Spec.ClaimRef == nil || target.Spec.ClaimRef.UID != "")
}

// finish switches the claim to the new PV, and then deletes or retains the source.
func (m *move) finish(ctx context.Context, target *corev1.PersistentVolume) error {
	if !m.Switched {
		switch err := m.switchClaim(ctx, target); {
		case errors.Is(err, errClaimGone):
			m.result.note("the claim was deleted after the switch, so PV %s is retained", m.To.Volume)
			if err := m.restartWorkloads(ctx); err != nil {
				return err
			}
			return m.retainSource(ctx)
		case err != nil:
			return err
		}
	}
	host.Checkpoint("move-switched")
	if !m.RemovesSource || !m.holds(m.source) {
		return m.retainSource(ctx)
	}
	if _, err := m.Client.CoreV1().Nodes().Get(ctx, m.From.Node, metav1.GetOptions{}); apierrors.IsNotFound(err) {
		return m.retainSource(ctx)
	}
	if isThere, err := m.hasCopy(ctx); err != nil {
		return err
	} else if !isThere {
		m.result.note("the copy, %s, is gone", m.To.Volume)
		return m.retainSource(ctx)
	}
	if err := m.removeData(ctx, m.From); err != nil {
		return fmt.Errorf("the claim has moved, but its old volume is not yet removed: %w", err)
	}
	host.Checkpoint("move-source-removed")
	return m.removePV(ctx, m.source.Name)
}

func (m *move) removePV(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	return swap.Swap{Client: m.Client}.RemoveVolume(ctx, name)
}

func (m *move) switchClaim(ctx context.Context, target *corev1.PersistentVolume) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	if err := m.prepareSwitch(ctx, target); err != nil {
		return err
	}
	s := m.swapTo(cmp.Or(m.Copy, target))
	if err := s.MoveClaim(ctx); err != nil {
		return fmt.Errorf("the claim is not yet bound to %s, which has its data and is reserved for it: %w", m.To.Volume, err)
	}
	host.Checkpoint("move-claim-bound")
	if err := m.restartWorkloads(ctx); err != nil {
		return err
	}
	host.Checkpoint("move-restarted")
	if err := swap.Poll(ctx, "a change to the claim", func() (bool, error) { return true, m.completeClaim(ctx, s) }); err != nil {
		return err
	}
	// Set the reclaim policy only now that the PV is bound. Before, Delete could have taken effect.
	if err := s.SetPolicy(ctx, m.To.Volume, m.NewPolicy); err != nil {
		return err
	}
	return m.update(ctx, func(_ *corev1.PersistentVolume, r *moveRecord) error { r.Switched = true; return nil })
}

// prepareSwitch checks for whatever may have changed since an earlier run was killed, and re-creates the new PV if
// necessary.
func (m *move) prepareSwitch(ctx context.Context, target *corev1.PersistentVolume) error {
	if hasBeenBound(target) {
		claim, err := m.Client.CoreV1().PersistentVolumeClaims(m.Claim.Namespace).Get(ctx, m.Claim.Name, metav1.GetOptions{})
		if err != nil || claim.DeletionTimestamp != nil || target.Spec.ClaimRef == nil || target.Spec.ClaimRef.UID != claim.UID {
			return cmp.Or(swap.IgnoreNotFound(err), errClaimGone)
		}
		return nil
	}
	if !m.resumed {
		return nil
	}
	if err := m.readClaim(ctx); err != nil && !errors.Is(err, errClaimGone) {
		return err
	}
	claim := m.Claim
	if err := m.update(ctx, func(_ *corev1.PersistentVolume, r *moveRecord) error { r.Claim = claim; return nil }); err != nil {
		return err
	}
	s := m.swapTo(m.Copy)
	if err := s.Check(ctx); err != nil || target != nil {
		return err
	}
	return s.CreateVolume(ctx)
}

// completeClaim restores the metadata of a claim that a StatefulSet re-created from its template while the switch had
// it deleted.
func (m *move) completeClaim(ctx context.Context, s swap.Swap) error {
	claim, err := m.Client.CoreV1().PersistentVolumeClaims(m.Claim.Namespace).Get(ctx, m.Claim.Name, metav1.GetOptions{})
	if err != nil || claim.Annotations[movedFromAnnotation] == m.source.Name {
		return err
	}
	if err := s.RestoreMetadata(ctx, claim); err != nil {
		return err
	}
	if class := claim.Spec.StorageClassName; class == nil || *class != m.Class {
		m.result.note("its StatefulSet made the claim again first, so that names the template's class, though its PV has %s", m.Class)
	}
	return nil
}

func (m *move) retainSource(ctx context.Context) error {
	m.result.note("the source is retained: PV %s, with the data in %s", m.source.Name, m.From.String())
	return m.dropRecord(ctx, m.liftHold)
}

// removeData deletes a volume. It retries for a while, since an agent may be restarting, or the driver of a killed run
// may still be cleaning up.
func (m *move) removeData(ctx context.Context, l Location) error {
	// The kubelet could not unstage the source during the copy, and its backoff before the next attempt can be as long
	// as unstagingTime.
	const pause, unstagingTime = 250 * time.Millisecond, 2*time.Minute + 2*time.Second
	options := fmt.Sprintf(`{%q: %q}`, flex.NameKey, l.Volume)
	for c, end := m.Cluster, time.Now().Add(m.Timeout); ; time.Sleep(pause) {
		_, err := cluster.Call[flex.Reply](ctx, c, l.Node, l.Pool, "delete", options)
		limit, isInUse := end, cluster.HasCode(err, flex.InUse)
		if isInUse && l == m.From {
			limit = end.Add(unstagingTime)
		}
		if err == nil || cluster.IsFinal(err) && !isInUse || time.Now().After(limit) {
			return err
		}
		if fresh := (&cluster.Cluster{Client: m.Client, Config: m.Config}); fresh.Find(ctx) == nil {
			c = fresh
		}
	}
}
