package migrate

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/swap"
)

// Evacuate moves every claim that is tied to a node. It moves the claims of one pod together, and one pod after
// another. A failure does not stop the other pods' claims.
func Evacuate(ctx context.Context, c *cluster.Cluster, node string, o MoveOptions) (r Moves, err error) {
	if c.Agents[node] == nil {
		return r, c.NoSuchNode(node)
	}
	o.evacuating, r.dryRun = node, o.DryRun
	if r.Claims, err = resumeEarlier(ctx, c, o, func(record *moveRecord) bool { return record.From.Node == node && !record.From.Shared }); err != nil {
		return r, err
	}
	s, err := inventoryNodes(ctx, c)
	if err != nil {
		return r, err
	}
	if err := s.resultOf(node).Err; err != nil {
		return r, fmt.Errorf("node %s: %w", node, err)
	}
	groups, err := claimsOn(ctx, c, s, node, &r)
	if err != nil {
		return r, err
	}
	for _, g := range groups {
		r.Claims = append(r.Claims, moveTogether(ctx, c, s, g.namespace, g.names, o)...)
	}
	return r, nil
}

// claimGroup is a set of claims that share pods, and that must therefore end up on the same node.
type claimGroup struct {
	namespace string
	names     []string
}

// claimsOn returns the groups of claims to move off a node. It adds everything else on the node to r.Stays.
func claimsOn(ctx context.Context, c *cluster.Cluster, s *nodeInventory, node string, r *Moves) (groups []claimGroup, err error) {
	volumes, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	claims, hasPV := map[string]*corev1.PersistentVolumeClaim{}, map[string]bool{}
	for i := range volumes.Items {
		pv := &volumes.Items[i]
		_, isOurs := c.PoolOf(pv)
		if isHere := isOurs && c.NodeOfVolume(pv) == node || dirOf(pv) != "" && slices.Equal(s.nodesOf(pv), []string{node}); !isHere {
			continue
		}
		hasPV[pvsource.VolumeOf(pv)] = true
		claim, err := swap.ClaimOf(ctx, c.Client, pv)
		switch {
		case err != nil:
			return nil, err
		case metav1.HasAnnotation(pv.ObjectMeta, cluster.MoveKey) && slices.ContainsFunc(r.Claims, func(m *MovedClaim) bool { return m.Namespace+"/"+m.Claim == cluster.ClaimOf(pv) }):
		case claim == nil:
			r.Stays = append(r.Stays, fmt.Sprintf("PV %s, which has no claim", pv.Name))
		default:
			claims[cluster.ClaimOf(pv)] = claim
		}
	}
	r.Stays = append(r.Stays, withoutPV(s.resultOf(node), hasPV)...)
	for _, key := range slices.Sorted(maps.Keys(claims)) {
		if claim := claims[key]; claim != nil {
			names, err := takeGroup(ctx, c, claim, claims)
			if err != nil {
				return nil, err
			}
			groups = append(groups, claimGroup{claim.Namespace, slices.Sorted(slices.Values(names))})
		}
	}
	return groups, nil
}

// takeGroup removes a claim from claims, together with all others that share a pod with it, directly or indirectly. It
// returns their names.
func takeGroup(ctx context.Context, c *cluster.Cluster, claim *corev1.PersistentVolumeClaim, claims map[string]*corev1.PersistentVolumeClaim) ([]string, error) {
	delete(claims, claim.Namespace+"/"+claim.Name)
	names := []string{claim.Name}
	if ref := metav1.GetControllerOf(claim); ref != nil && ref.Kind == "Pod" {
		return names, nil // an ephemeral claim cannot move, and does not hold back its pod's other claims
	}
	users, err := usersOf(ctx, c, claim)
	for _, user := range users {
		for _, volume := range user.Spec.Volumes {
			if source := volume.PersistentVolumeClaim; source != nil && claims[claim.Namespace+"/"+source.ClaimName] != nil {
				more, err := takeGroup(ctx, c, claims[claim.Namespace+"/"+source.ClaimName], claims)
				if err != nil {
					return nil, err
				}
				names = append(names, more...)
			}
		}
	}
	return names, err
}

// withoutPV describes the volumes and snapshots in a node's local pools that have no PV.
func withoutPV(a cluster.NodeResult, hasPV map[string]bool) (all []string) {
	for _, p := range a.Pools {
		if p.Error != "" {
			all = append(all, fmt.Sprintf("whatever pool %s has, which did not answer: %s", p.Name, p.Error))
		}
		if p.Reach != backends.OwnNode {
			continue
		}
		for _, row := range cluster.RowsOf(a.Name, p, cluster.Objects{}, cluster.Objects{}) {
			if what := map[cluster.Kind]string{cluster.Inline: "inline volume", cluster.Snapshot: "snapshot"}[row.Kind]; what != "" {
				all = append(all, fmt.Sprintf("%s %s of pool %s", what, row.Name, p.Name))
			} else if !hasPV[row.Name] {
				all = append(all, fmt.Sprintf("volume %s of pool %s, which has no PV", row.Name, p.Name))
			}
		}
	}
	return all
}
