package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"stowage/backends"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

// VolumeOnNode is a volume, with the node and the pool that reported it.
type VolumeOnNode struct {
	Node   string
	Pool   report.Pool
	Volume report.Volume
}

// BoundClaim returns a bound claim and its PV, which must be in a pool that the command includes.
func (c *Cluster) BoundClaim(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume, error) {
	claim, err := c.Client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil, fmt.Errorf("namespace %s has no claim %s; name another with -n", namespace, backends.Quote(name))
	} else if err != nil {
		return nil, nil, err
	}
	notBound := fmt.Errorf("claim %s/%s has no volume yet; start a pod on it", namespace, name)
	if claim.Spec.VolumeName == "" {
		return nil, nil, notBound
	}
	pv, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return nil, nil, fmt.Errorf("looking up the volume of claim %s/%s: %w", namespace, name, err)
	}
	switch _, isOurs := c.PoolOf(pv); {
	case !RefersTo(pv, claim.UID) && IsBeingChanged(pv):
		return nil, nil, fmt.Errorf("claim %s/%s is being moved or converted; `kubectl stowage doctor` says how to finish that", namespace, name)
	case !RefersTo(pv, claim.UID):
		return nil, nil, notBound
	case !isOurs:
		return nil, nil, fmt.Errorf("claim %s/%s is not in %s", namespace, name, cmp.Or(c.Pool, "any pool of Stowage's"))
	}
	return claim, pv, nil
}

// BoundVolume returns the PV of a bound claim. It refuses a pre-provisioned volume, which the driver cannot copy.
func (c *Cluster) BoundVolume(ctx context.Context, namespace, name string) (*corev1.PersistentVolume, error) {
	_, pv, err := c.BoundClaim(ctx, namespace, name)
	if err != nil {
		return nil, err
	}
	if source, _ := pvsource.Of(pv); source.Existing() != "" {
		return nil, fmt.Errorf("claim %s/%s is of a pre-provisioned volume, which has no name in its pool; copy its files from a pod", namespace, name)
	}
	return pv, nil
}

// FindVolume returns the node on which to read a PV's volume. In a shared pool it prefers a node that has the volume
// mounted, since only that node can freeze it.
func (c *Cluster) FindVolume(pv *corev1.PersistentVolume, reports []NodeResult) (VolumeOnNode, error) {
	poolName, _ := c.PoolOf(pv)
	var candidates []VolumeOnNode
	for _, a := range reports {
		for _, p := range a.Pools {
			i := slices.IndexFunc(p.Volumes, func(v report.Volume) bool { return v.Name == pvsource.VolumeOf(pv) })
			if i >= 0 && p.Name == poolName && a.Name == cmp.Or(pv.Annotations[agent.NodeAnnotation], a.Name) {
				candidates = append(candidates, VolumeOnNode{a.Name, p, p.Volumes[i]})
			}
		}
	}
	switch {
	case len(candidates) == 0:
		return VolumeOnNode{}, errors.Join(fmt.Errorf("no node that was asked has volume %s of claim %s", pvsource.VolumeOf(pv), ClaimOf(pv)), Incomplete(FailuresIn(reports)))
	case len(candidates) > 1 && candidates[0].Pool.Reach == backends.OwnNode:
		return VolumeOnNode{}, fmt.Errorf("nodes %s and %s both have a volume %s; say which is the claim's with --node", candidates[0].Node, candidates[1].Node, pv.Name)
	}
	return slices.MaxFunc(candidates, func(a, b VolumeOnNode) int { return len(a.Volume.Mounts) - len(b.Volume.Mounts) }), nil
}

// IsBeingChanged reports whether a move or a conversion of the PV is unfinished.
func IsBeingChanged(pv *corev1.PersistentVolume) bool {
	return metav1.HasAnnotation(pv.ObjectMeta, MoveKey) || metav1.HasAnnotation(pv.ObjectMeta, ConvertKey)
}

// RefersTo reports whether a PV's claimRef has the given UID, which is a claim's or a hold's.
func RefersTo(pv *corev1.PersistentVolume, uid types.UID) bool {
	return pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == uid
}

// These keys mark a PV whose move or conversion is unfinished. Package migrate writes them.
const (
	// MoveKey names the annotation that holds a move's record on the source PV, the label by which such PVs are listed,
	// and the finalizer that keeps the PV, and so the record, from being deleted.
	MoveKey = pool.Vendor + "/move"

	// ConvertKey names the annotation that holds a conversion's mark, and the label by which marked PVs and saved copies
	// of them are listed.
	ConvertKey = pool.Vendor + "/convert"
)

// LocateClaim returns the PV of a bound claim, and the node on which to read its volume.
func (c *Cluster) LocateClaim(ctx context.Context, namespace, claim string) (*corev1.PersistentVolume, VolumeOnNode, error) {
	pv, err := c.BoundVolume(ctx, namespace, claim)
	if err != nil {
		return nil, VolumeOnNode{}, err
	}
	reports, err := c.QueryNodes(ctx, report.Mounts)
	if err != nil {
		return nil, VolumeOnNode{}, err
	}
	found, err := c.FindVolume(pv, reports)
	return pv, found, err
}
