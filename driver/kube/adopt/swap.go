package adopt

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"stowage/driver/host"
	"stowage/driver/kube/internal/swap"
)

func (c Cluster) forward(s *saved) swap.Swap  { return c.newSwap(s, s.Volume.Name, s.Adopted) }
func (c Cluster) backward(s *saved) swap.Swap { return c.newSwap(s, s.Adopted.Name, s.Volume) }

func (c Cluster) newSwap(s *saved, from string, to *corev1.PersistentVolume) swap.Swap {
	return swap.Swap{Client: c.Client, From: from, To: to, Claim: s.Claim, Command: "adopt", SavedIn: c.file("")}
}

// carryOut can be repeated from any step.
func carryOut(ctx context.Context, s swap.Swap) error {
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	if err := swap.IgnoreNotFound(s.SetPolicy(ctx, s.From, corev1.PersistentVolumeReclaimRetain)); err != nil {
		return err
	}
	host.Checkpoint("adopt-retained")
	if err := s.CreateVolume(ctx); err != nil {
		return err
	}
	host.Checkpoint("adopt-volume-created")
	if s.Claim != nil {
		if err := s.MoveClaim(ctx); err != nil {
			return fmt.Errorf("the claim is not yet bound to %s, which is retained and reserved for it: %w", s.To.Name, err)
		}
	}
	host.Checkpoint("adopt-claim-moved")
	if err := s.RemoveVolume(ctx, s.From); err != nil || s.To.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return err
	}
	// Only now that it is bound, or the policy Delete could take effect.
	return s.SetPolicy(ctx, s.To.Name, s.To.Spec.PersistentVolumeReclaimPolicy)
}
