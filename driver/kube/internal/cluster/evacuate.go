package cluster

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/kube/internal/swap"
)

// Evacuate moves every claim that is tied to a node, one pod's at a time. A claim that fails holds up no other.
func (c *Cluster) Evacuate(ctx context.Context, node string, o MoveOptions) (r Moves, err error) {
	if c.agents[node] == nil {
		return r, (&Cluster{Node: node, namespace: c.namespace}).noSuchNode()
	}
	o.leaving, r.dryRun = node, o.DryRun
	if r.Claims, err = c.settleEarlier(ctx, o, func(record *moveRecord) bool { return record.From.Node == node && !record.From.Shared }); err != nil {
		return r, err
	}
	s, err := c.surveyForMoves(ctx)
	if err != nil {
		return r, err
	}
	if err := s.answerOf(node).err; err != nil {
		return r, fmt.Errorf("node %s: %w", node, err)
	}
	groups, err := c.claimsOn(ctx, s, node, &r)
	if err != nil {
		return r, err
	}
	for _, g := range groups {
		r.Claims = append(r.Claims, c.moveTogether(ctx, s, g.namespace, g.names, o)...)
	}
	return r, nil
}

// claimGroup is claims that pods tie to each other, and that must so end on one node.
type claimGroup struct {
	namespace string
	names     []string
}

// claimsOn returns the groups to move, and adds to r what else the node has.
func (c *Cluster) claimsOn(ctx context.Context, s *moveSurvey, node string, r *Moves) (groups []claimGroup, err error) {
	volumes, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	claims, hasPV := map[string]*corev1.PersistentVolumeClaim{}, map[string]bool{}
	for i := range volumes.Items {
		pv := &volumes.Items[i]
		_, isOurs := c.poolOf(pv)
		if isHere := isOurs && c.nodeOfVolume(pv) == node || dirOf(pv) != "" && slices.Equal(s.nodesOf(pv), []string{node}); !isHere {
			continue
		}
		hasPV[nameInDriver(pv)] = true
		claim, err := swap.ClaimOf(ctx, c.Client, pv)
		switch {
		case err != nil:
			return nil, err
		case metav1.HasAnnotation(pv.ObjectMeta, moveKey) && slices.ContainsFunc(r.Claims, func(m *MovedClaim) bool { return m.Namespace+"/"+m.Claim == claimOf(pv) }):
		case claim == nil:
			r.Stays = append(r.Stays, fmt.Sprintf("PV %s, which has no claim", pv.Name))
		default:
			claims[claimOf(pv)] = claim
		}
	}
	r.Stays = append(r.Stays, withoutPV(s.answerOf(node), hasPV)...)
	for _, key := range slices.Sorted(maps.Keys(claims)) {
		if claim := claims[key]; claim != nil {
			names, err := c.takeGroup(ctx, claim, claims)
			if err != nil {
				return nil, err
			}
			groups = append(groups, claimGroup{claim.Namespace, slices.Sorted(slices.Values(names))})
		}
	}
	return groups, nil
}

// takeGroup removes from claims one, and all that its pods lead to.
func (c *Cluster) takeGroup(ctx context.Context, claim *corev1.PersistentVolumeClaim, claims map[string]*corev1.PersistentVolumeClaim) ([]string, error) {
	delete(claims, claim.Namespace+"/"+claim.Name)
	names := []string{claim.Name}
	if ref := metav1.GetControllerOf(claim); ref != nil && ref.Kind == "Pod" {
		return names, nil // it cannot move, and need not for its pod's others to
	}
	users, err := c.usersOf(ctx, claim)
	for _, user := range users {
		for _, volume := range user.Spec.Volumes {
			if source := volume.PersistentVolumeClaim; source != nil && claims[claim.Namespace+"/"+source.ClaimName] != nil {
				more, err := c.takeGroup(ctx, claims[claim.Namespace+"/"+source.ClaimName], claims)
				if err != nil {
					return nil, err
				}
				names = append(names, more...)
			}
		}
	}
	return names, err
}

// withoutPV describes what a node's own pools have that no PV leads to.
func withoutPV(a answer, hasPV map[string]bool) (all []string) {
	for _, p := range a.Pools {
		if p.Error != "" {
			all = append(all, fmt.Sprintf("whatever pool %s has, which did not answer: %s", p.Name, p.Error))
		}
		if p.Reach != backends.OwnNode {
			continue
		}
		for _, row := range rowsOf(a.name, p, objects{}, objects{}) {
			if what := map[Kind]string{Inline: "inline volume", Snapshot: "snapshot"}[row.Kind]; what != "" {
				all = append(all, fmt.Sprintf("%s %s of pool %s", what, row.Name, p.Name))
			} else if !hasPV[row.Name] {
				all = append(all, fmt.Sprintf("volume %s of pool %s, which has no PV", row.Name, p.Name))
			}
		}
	}
	return all
}
