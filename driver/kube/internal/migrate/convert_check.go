package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

func (v *conversion) findSource(ctx context.Context) (err error) {
	moving, err := listMoveSources(ctx, v.Cluster)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(moving, func(pv corev1.PersistentVolume) bool { return cluster.ClaimOf(&pv) == v.Namespace+"/"+v.Claim }) {
		return errors.New("it is being moved; wait for that to end or, if it was killed, run `kubectl stowage move` again")
	}
	if v.claim, v.source, err = v.BoundClaim(ctx, v.Namespace, v.Claim); err != nil {
		return err
	}
	if v.claim.DeletionTimestamp != nil || v.source.DeletionTimestamp != nil {
		return errors.New("it is being deleted, or its PV is")
	}
	v.Volume = v.source.Name
	return nil
}

// check refuses a conversion whose result could not be mounted, and sends each write as a dry run.
func (v *conversion) check(ctx context.Context) error {
	if err := v.checkSource(ctx); err != nil {
		return err
	}
	reports, err := v.QueryNodes(ctx, report.Mounts)
	if err != nil {
		return err
	}
	return cmp.Or(v.checkFrontEnd(ctx, reports), v.tryWrites(ctx))
}

func (v *conversion) checkSource(ctx context.Context) error {
	if v.To == cluster.Flex {
		if err := checkFitsFlex(v.source); err != nil {
			return err
		}
	}
	_, err := v.stoppingPods(ctx)
	return err
}

func checkFitsFlex(pv *corev1.PersistentVolume) error {
	switch source, _ := pvsource.Of(pv); {
	case pv.Spec.VolumeMode != nil && *pv.Spec.VolumeMode == corev1.PersistentVolumeBlock:
		return errors.New("it is a raw block volume, which FlexVolume cannot serve")
	case len(pv.Spec.MountOptions) > 0:
		return fmt.Errorf("its PV has the mountOptions %s, and the kubelet starts no pod on a FlexVolume that has any; remove them from PV %s if it can do without",
			backends.Quote(strings.Join(pv.Spec.MountOptions, ",")), pv.Name)
	case source.Existing() == "" && source.Volume != pv.Name:
		return fmt.Errorf("its PV %s has the volumeHandle %s, and a FlexVolume's PV must be named as its volume is; write that PV by hand", pv.Name, backends.Quote(source.Volume))
	}
	return nil
}

// locate finds the volume's node. It fails for a PV that really refers to an inline volume, since that has a different
// name in its pool.
func (v *conversion) locate(reports []cluster.NodeResult) error {
	source, _ := pvsource.Of(v.source)
	v.location = Location{Pool: source.Pool, Volume: source.Volume, Shared: true}
	if source.Existing() != "" {
		return nil // drivers do not list pre-provisioned volumes
	}
	h, err := v.FindVolume(v.source, reports)
	v.location.Node, v.location.Shared = h.Node, h.Pool.Reach != backends.OwnNode
	return err
}

// checkFrontEnd checks that the new front end is available on the volume's node or, for a shared pool, on some node.
func (v *conversion) checkFrontEnd(ctx context.Context, reports []cluster.NodeResult) error {
	if err := v.locate(reports); err != nil {
		return err
	}
	l, where := v.location, "any node"
	if !l.Shared {
		where = "node " + l.Node
	}
	isThere := func(node string) bool { return l.Shared || node == l.Node }
	if v.To == cluster.Flex {
		if !slices.ContainsFunc(reports, func(a cluster.NodeResult) bool { return isThere(a.Name) && cluster.ServesFlex(a.PoolNamed(l.Pool)) }) {
			return fmt.Errorf("the kubelet of %s has no FlexVolume driver for pool %s; see `kubectl stowage doctor`", where, l.Pool)
		}
		return nil
	}
	if spec, err := pool.Parse([]byte(v.Pools[l.Pool])); err != nil || !spec.CSI {
		return fmt.Errorf("pool %s is not served through CSI; add `csi: true` to it, and upgrade the installation", l.Pool)
	}
	nodes, err := v.Client.StorageV1().CSINodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	isPools := func(d storagev1.CSINodeDriver) bool { return d.Name == pool.CSIDriver(l.Pool) }
	if !slices.ContainsFunc(nodes.Items, func(n storagev1.CSINode) bool { return isThere(n.Name) && slices.ContainsFunc(n.Spec.Drivers, isPools) }) {
		return fmt.Errorf("the CSI driver %s is not registered on %s; see `kubectl stowage doctor`", pool.CSIDriver(l.Pool), where)
	}
	return nil
}

func (v *conversion) tryWrites(ctx context.Context) error {
	held, dryRun := v.source.DeepCopy(), []string{metav1.DryRunAll}
	held.ResourceVersion = "" // so that a controller's concurrent write does not look like a refusal
	putHold(held, v.mark.Hold)
	if err := v.mark.putOn(held); err != nil {
		return err
	}
	needs := []authorizationv1.ResourceAttributes{{Verb: "patch", Resource: "persistentvolumeclaims", Namespace: v.Namespace, Name: v.Claim}}
	for _, verb := range []string{"create", "update", "delete"} {
		needs = append(needs, authorizationv1.ResourceAttributes{Verb: verb, Resource: "configmaps", Namespace: v.AgentNamespace})
	}
	s := v.swapFor(held)
	if err := s.Check(ctx, needs...); err != nil {
		return err
	}
	if err := tryHolding(ctx, v.Cluster, held, cluster.ConvertKey); err != nil {
		return err
	}
	if err := v.save(ctx, s, dryRun); err != nil {
		return fmt.Errorf("saving the new PV in namespace %s would be refused: %w", v.AgentNamespace, err)
	}
	return nil
}
