package migrate

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/flex"
	"stowage/driver/host"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/swap"
)

// rollBack undoes a move. It gives the source back to the workload before it deletes the copy, because the copy's node
// may be what failed.
func (m *move) rollBack(ctx context.Context) error {
	if err := m.update(ctx, func(_ *corev1.PersistentVolume, r *moveRecord) error {
		r.Copy, r.OwesClaim = nil, r.OwesClaim || r.Copy != nil
		return nil
	}); err != nil {
		return err
	}
	if err := m.removePV(ctx, m.To.Volume); err != nil {
		return err
	}
	if err := m.release(ctx); errors.Is(err, errTakenOver) {
		return err
	} else if err = errors.Join(err, m.restartWorkloads(ctx)); err != nil {
		return err
	}
	host.Checkpoint("move-released")
	switch err := m.removeData(ctx, m.To); {
	case err == nil, cluster.HasCode(err, flex.Invalid): // a pool that refuses this as Invalid also refused to create it
	case !m.resumed:
		return fmt.Errorf("the claim is as it was, but the copy is not yet removed: %w", err)
	default:
		// This is at least the second attempt, so give up on the copy. Otherwise a node that is gone for good would
		// stop the claim from ever moving.
		m.result.note("the unused copy %s may be left in %s, where doctor will show it: %v", m.To.Volume, m.To.String(), err)
	}
	return m.dropRecord(ctx, func(*corev1.PersistentVolume) {})
}

// release undoes hold. It restores the reclaim policy only once the PV is Bound again, since Delete would otherwise
// take effect.
func (m *move) release(ctx context.Context) error {
	if m.OldPolicy == "" {
		return nil
	}
	if err := m.rebind(ctx); err != nil {
		return err
	}
	if err := awaitRebound(ctx, m.Cluster, m.Claim); errors.Is(err, errClaimGone) {
		m.result.note("the claim was deleted during the move, so PV %s is retained, with its data", m.source.Name)
		return nil
	} else if err != nil {
		return err
	}
	return onceBound(ctx, m.source.Name, func(ctx context.Context) error {
		return m.update(ctx, func(pv *corev1.PersistentVolume, r *moveRecord) error {
			if pv.Status.Phase != corev1.VolumeBound {
				return errNotBound
			}
			pv.Spec.PersistentVolumeReclaimPolicy, r.OldPolicy = r.OldPolicy, ""
			return nil
		})
	})
}

// rebind lifts the hold. If an abandoned switch had already deleted the claim, it re-creates the claim.
func (m *move) rebind(ctx context.Context) error {
	claim, err := m.Client.CoreV1().PersistentVolumeClaims(m.Claim.Namespace).Get(ctx, m.Claim.Name, metav1.GetOptions{})
	if swap.IgnoreNotFound(err) != nil {
		return err
	}
	if isIntact := err == nil && claim.UID == m.Claim.UID && claim.DeletionTimestamp == nil; isIntact || !m.OwesClaim {
		return m.update(ctx, func(pv *corev1.PersistentVolume, _ *moveRecord) error { m.liftHold(pv); return nil })
	}
	if err := m.update(ctx, func(pv *corev1.PersistentVolume, r *moveRecord) error {
		if r.holds(pv) {
			pv.Spec.ClaimRef.UID = "" // reserve the PV for the claim's name
		}
		return nil
	}); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	back := m.swapTo(m.source)
	back.From, back.Claim = m.To.Volume, m.Claim
	if err := back.CheckOwners(ctx); err != nil {
		return err
	}
	return back.MoveClaim(ctx)
}

// withdraw cleans up what this run did after another run took the move over. If this run may have committed its copy to
// the record, it leaves the copy to the other run.
func (m *move) withdraw(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), finishTimeout)
	defer cancel()
	pv, err := m.Client.CoreV1().PersistentVolumes().Get(ctx, m.source.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && !metav1.HasAnnotation(pv.ObjectMeta, cluster.MoveKey) {
		err = m.restartWorkloads(ctx)
	}
	if err != nil || m.sentCommit {
		return err
	}
	if target, err := m.destinationPV(ctx); err != nil || hasBeenBound(target) {
		return err
	}
	if err := m.removePV(ctx, m.To.Volume); err != nil {
		return err
	}
	return m.removeData(ctx, m.To)
}
