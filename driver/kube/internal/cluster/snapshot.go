package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
)

// SnapshotOutcome is the report of a command on one snapshot.
type SnapshotOutcome struct {
	SnapshotRow

	// Kept names the snapshot that preserves what a rollback replaced.
	Kept string `json:"kept,omitempty"`

	text string
}

// Print writes one line.
func (o SnapshotOutcome) Print(w io.Writer) { commandline.Printf(w, "%s\n", o.text) }

// volumeOnNode is a volume, with the node and the pool that reported it.
type volumeOnNode struct {
	node   string
	pool   report.Pool
	volume report.Volume
}

// TakeSnapshot takes a snapshot of a bound claim. The name must be unused in the claim's namespace.
func (c *Cluster) TakeSnapshot(ctx context.Context, namespace, claim, name string) (o SnapshotOutcome, err error) {
	if name == "" {
		return o, errors.New("the snapshot's name is empty")
	}
	if err := engine.CheckName(name); err != nil {
		return o, err
	}
	pv, err := c.boundVolume(ctx, namespace, claim)
	if err != nil {
		return o, err
	}
	reports, err := c.queryNodes(ctx, report.Mounts)
	if err != nil {
		return o, err
	}
	if taken := snapshotsIn(reports, namespace).named(name); len(taken) > 0 {
		return o, fmt.Errorf("snapshot %q exists, taken of %s at %s; use another name, or remove it first", name, cmp.Or(taken[0].Claim, taken[0].Volume), taken[0].Taken.Format(time.RFC3339))
	}
	h, err := c.findVolume(pv, reports)
	if err != nil {
		return o, err
	}
	// A snapshot belongs to the claim in its volume's labels, and the agent may not have recorded this claim there yet.
	if h.volume.Claim != claimOf(pv) {
		singlePod := strconv.FormatBool(slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOncePod))
		if _, err := call[flex.Reply](ctx, c, h.node, h.pool.Name, "bind", "-o=json", "--single-pod="+singlePod, "--", h.volume.Name, claimOf(pv)); err != nil {
			return o, err
		}
	}
	taken, err := call[report.Snapshot](ctx, c, h.node, h.pool.Name, "snapshot", "create", "-o=json", "--", h.volume.Name, nameInPool(namespace, name))
	return SnapshotOutcome{SnapshotRow: newSnapshotRow(h.node, h.pool, taken), text: fmt.Sprintf("took snapshot %q of claim %s", name, claimOf(pv))}, err
}

// boundClaim returns a bound claim and its PV, which must be in a pool that the command includes.
func (c *Cluster) boundClaim(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume, error) {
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
	switch _, isOurs := c.poolOf(pv); {
	case !refersTo(pv, claim.UID) && isBeingChanged(pv):
		return nil, nil, fmt.Errorf("claim %s/%s is being moved or converted; `kubectl stowage doctor` says how to finish that", namespace, name)
	case !refersTo(pv, claim.UID):
		return nil, nil, notBound
	case !isOurs:
		return nil, nil, fmt.Errorf("claim %s/%s is not in %s", namespace, name, cmp.Or(c.Pool, "any pool of Stowage's"))
	}
	return claim, pv, nil
}

// boundVolume returns the PV of a bound claim. It refuses a pre-provisioned volume, which the driver cannot copy.
func (c *Cluster) boundVolume(ctx context.Context, namespace, name string) (*corev1.PersistentVolume, error) {
	_, pv, err := c.boundClaim(ctx, namespace, name)
	if err != nil {
		return nil, err
	}
	if source, _ := pvsource.Of(pv); source.Existing() != "" {
		return nil, fmt.Errorf("claim %s/%s is of existing storage, which has no name in its pool; copy its files from a pod", namespace, name)
	}
	return pv, nil
}

// findVolume returns the node on which to read a PV's volume. In a shared pool it prefers a node that has the volume
// mounted, since only that node can freeze it.
func (c *Cluster) findVolume(pv *corev1.PersistentVolume, reports []nodeResult) (volumeOnNode, error) {
	poolName, _ := c.poolOf(pv)
	var candidates []volumeOnNode
	for _, a := range reports {
		for _, p := range a.Pools {
			i := slices.IndexFunc(p.Volumes, func(v report.Volume) bool { return v.Name == volumeHandle(pv) })
			if i >= 0 && p.Name == poolName && a.name == cmp.Or(pv.Annotations[agent.NodeAnnotation], a.name) {
				candidates = append(candidates, volumeOnNode{a.name, p, p.Volumes[i]})
			}
		}
	}
	switch {
	case len(candidates) == 0:
		return volumeOnNode{}, errors.Join(fmt.Errorf("no node that was asked has volume %s of claim %s", volumeHandle(pv), claimOf(pv)), Listing{Failures: failuresIn(reports)}.Err())
	case len(candidates) > 1 && candidates[0].pool.Reach == backends.OwnNode:
		return volumeOnNode{}, fmt.Errorf("nodes %s and %s both have a volume %s; say which is the claim's with --node", candidates[0].node, candidates[1].node, pv.Name)
	}
	return slices.MaxFunc(candidates, func(a, b volumeOnNode) int { return len(a.volume.Mounts) - len(b.volume.Mounts) }), nil
}

// RemoveSnapshot deletes one of a namespace's snapshots.
func (c *Cluster) RemoveSnapshot(ctx context.Context, namespace, name string) (o SnapshotOutcome, err error) {
	if o.SnapshotRow, err = c.findSnapshot(ctx, namespace, name); err != nil {
		return o, err
	}
	if err := c.checkNoVolumeSnapshot(ctx, o.SnapshotRow); err != nil {
		return o, err
	}
	_, err = call[flex.Reply](ctx, c, o.via, o.Pool, "snapshot", "rm", "-o=json", "--", o.NameInPool)
	o.text = fmt.Sprintf("removed snapshot %q", name)
	return o, err
}

// RollBack restores a volume to one of a namespace's snapshots.
func (c *Cluster) RollBack(ctx context.Context, namespace, name string) (o SnapshotOutcome, err error) {
	if o.SnapshotRow, err = c.findSnapshot(ctx, namespace, name); err != nil {
		return o, err
	}
	subject := "inline volume " + o.Volume
	if o.Claim != "" {
		// Check the volume's current claim, which may be in another namespace by now.
		pv, err := c.pvOfVolume(ctx, o.Pool, o.Volume)
		if err != nil {
			return o, err
		}
		if pv == nil || pv.Status.Phase != corev1.VolumeBound || !strings.HasPrefix(claimOf(pv), namespace+"/") {
			return o, fmt.Errorf("no claim in namespace %[1]s has the volume of snapshot %[2]q now; make a new one with `kubectl stowage restore CLAIM --snapshot %[2]s -n %[1]s`", namespace, name)
		}
		subject = "claim " + claimOf(pv)
	}
	done, err := call[struct{ Kept string }](ctx, c, o.via, o.Pool, "snapshot", "rollback", "-o=json", "--", o.NameInPool)
	o.Kept = o.shortName(done.Kept)
	o.text = fmt.Sprintf("rolled %s back to snapshot %q; what it held is now snapshot %q", subject, name, o.Kept)
	return o, err
}
