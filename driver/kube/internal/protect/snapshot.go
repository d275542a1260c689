package protect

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

	"stowage/driver/engine"
	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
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

// TakeSnapshot takes a snapshot of a bound claim. The name must be unused in the claim's namespace.
func TakeSnapshot(ctx context.Context, c *cluster.Cluster, namespace, claim, name string) (o SnapshotOutcome, err error) {
	if name == "" {
		return o, errors.New("the snapshot's name is empty")
	}
	if err := engine.CheckName(name); err != nil {
		return o, err
	}
	pv, err := c.BoundVolume(ctx, namespace, claim)
	if err != nil {
		return o, err
	}
	reports, err := c.QueryNodes(ctx, report.Mounts)
	if err != nil {
		return o, err
	}
	if taken := snapshotsIn(reports, namespace).named(name); len(taken) > 0 {
		return o, fmt.Errorf("snapshot %q exists, taken of %s at %s; use another name, or remove it first", name, cmp.Or(taken[0].Claim, taken[0].Volume), taken[0].Taken.Format(time.RFC3339))
	}
	h, err := c.FindVolume(pv, reports)
	if err != nil {
		return o, err
	}
	// A snapshot belongs to the claim in its volume's labels, and the agent may not have recorded this claim there yet.
	if h.Volume.Claim != cluster.ClaimOf(pv) {
		singlePod := strconv.FormatBool(slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOncePod))
		if _, err := cluster.Call[flex.Reply](ctx, c, h.Node, h.Pool.Name, "bind", "-o=json", "--single-pod="+singlePod, "--", h.Volume.Name, cluster.ClaimOf(pv)); err != nil {
			return o, err
		}
	}
	taken, err := cluster.Call[report.Snapshot](ctx, c, h.Node, h.Pool.Name, "snapshot", "create", "-o=json", "--", h.Volume.Name, cluster.NameInPool(namespace, name))
	return SnapshotOutcome{SnapshotRow: newSnapshotRow(h.Node, h.Pool, taken), text: fmt.Sprintf("took snapshot %q of claim %s", name, cluster.ClaimOf(pv))}, err
}

// RemoveSnapshot deletes one of a namespace's snapshots.
func RemoveSnapshot(ctx context.Context, c *cluster.Cluster, namespace, name string) (o SnapshotOutcome, err error) {
	if o.SnapshotRow, err = findSnapshot(ctx, c, namespace, name); err != nil {
		return o, err
	}
	if err := checkNoVolumeSnapshot(ctx, c, o.SnapshotRow); err != nil {
		return o, err
	}
	_, err = cluster.Call[flex.Reply](ctx, c, o.via, o.Pool, "snapshot", "rm", "-o=json", "--", o.NameInPool)
	o.text = fmt.Sprintf("removed snapshot %q", name)
	return o, err
}

// RollBack restores a volume to one of a namespace's snapshots.
func RollBack(ctx context.Context, c *cluster.Cluster, namespace, name string) (o SnapshotOutcome, err error) {
	if o.SnapshotRow, err = findSnapshot(ctx, c, namespace, name); err != nil {
		return o, err
	}
	subject := "inline volume " + o.Volume
	if o.Claim != "" {
		// Check the volume's current claim, which may be in another namespace by now.
		pv, err := c.PVOfVolume(ctx, o.Pool, o.Volume)
		if err != nil {
			return o, err
		}
		if pv == nil || pv.Status.Phase != corev1.VolumeBound || !strings.HasPrefix(cluster.ClaimOf(pv), namespace+"/") {
			return o, fmt.Errorf("no claim in namespace %[1]s has the volume of snapshot %[2]q now; make a new one with `kubectl stowage restore CLAIM --snapshot %[2]s -n %[1]s`", namespace, name)
		}
		subject = "claim " + cluster.ClaimOf(pv)
	}
	done, err := cluster.Call[struct{ Kept string }](ctx, c, o.via, o.Pool, "snapshot", "rollback", "-o=json", "--", o.NameInPool)
	o.Kept = cluster.ShortName(o.Namespace, done.Kept)
	o.text = fmt.Sprintf("rolled %s back to snapshot %q; what it held is now snapshot %q", subject, name, o.Kept)
	return o, err
}

// checkNoVolumeSnapshot refuses to delete a snapshot that a VolumeSnapshotContent refers to, because the content would
// still say that it is ready to use.
func checkNoVolumeSnapshot(ctx context.Context, c *cluster.Cluster, s SnapshotRow) error {
	if spec, err := pool.Parse([]byte(c.Pools[s.Pool])); err == nil && !spec.CSI {
		return nil
	}
	contents, err := c.SnapshotContents(ctx)
	for _, content := range contents {
		if content.Spec.Driver == pool.CSIDriver(s.Pool) && content.Status.SnapshotHandle == s.NameInPool {
			return fmt.Errorf("snapshot %q belongs to %s; delete those instead", s.Name, cluster.DescribeContent(content))
		}
	}
	return err
}
