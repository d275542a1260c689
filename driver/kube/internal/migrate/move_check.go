package migrate

import (
	"cmp"
	"context"
	"slices"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/driver/flex"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/swap"
)

// check sends each of the move's writes as a dry run, and collects the steps that --dry-run prints.
func (m *move) check(ctx context.Context) error {
	if _, err := m.provisionOptions(); err != nil {
		return err
	}
	namespace := m.Claim.Namespace
	if err := m.swapTo(m.newVolume(flex.Volume{Size: m.Size})).Check(ctx,
		authorizationv1.ResourceAttributes{Verb: "watch", Resource: "pods", Namespace: namespace},
		authorizationv1.ResourceAttributes{Verb: "patch", Resource: "persistentvolumeclaims", Namespace: namespace, Name: m.Claim.Name},
		authorizationv1.ResourceAttributes{Verb: "delete", Resource: "persistentvolumes", Name: m.To.Volume},
	); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, swap.Timeout)
	defer cancel()
	return swap.Poll(ctx, "a dry run", func() (bool, error) { return true, cmp.Or(m.tryHold(ctx), m.tryStop(ctx)) })
}

func (m *move) tryHold(ctx context.Context) error {
	pv, err := m.Client.CoreV1().PersistentVolumes().Get(ctx, m.source.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if err := m.checkSource(pv); err != nil {
		return err
	}
	r := m.moveRecord
	r.putHoldOn(pv)
	r.Copy = m.newVolume(flex.Volume{Size: m.Size})
	if err := r.putOn(pv); err != nil {
		return err
	}
	return tryHolding(ctx, m.Cluster, pv, cluster.MoveKey)
}

func (m *move) tryStop(ctx context.Context) error {
	m.steps = nil
	for _, user := range m.users {
		if !m.Stops && user.UID != "" {
			m.steps = append(m.steps, "after the first copy it waits for "+user.what+" to stop")
		} else if m.Stops {
			step, err := m.stop(ctx, user.Pod, []string{metav1.DryRunAll})
			if err != nil {
				return err
			}
			if step = "--stop " + step; step != "--stop " && !slices.Contains(m.steps, step) {
				m.steps = append(m.steps, step)
			}
		}
	}
	if m.Stops {
		if _, err := listWorkloads(ctx, m.Cluster, m.Claim.Namespace, replicaSet, metav1.ListOptions{LabelSelector: m.stopLabel()}); err != nil {
			return err // restartWorkloads will need to list them
		}
	}
	m.steps = append(m.steps, "the source is then "+map[bool]string{true: "removed", false: "retained"}[m.RemovesSource])
	return nil
}
