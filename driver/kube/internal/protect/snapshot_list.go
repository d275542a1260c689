package protect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/report"
)

// SnapshotRow is a snapshot, with the name that it has in its namespace.
type SnapshotRow struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`

	// Claim is empty for a snapshot of an inline volume.
	Claim  string `json:"claim,omitempty"`
	Volume string `json:"volume"`

	// Node is empty in a shared pool. NameInPool is the driver's name for the snapshot.
	Node       string `json:"node,omitempty"`
	Pool       string `json:"pool"`
	NameInPool string `json:"nameInPool"`

	Size  int64     `json:"size"`
	Taken time.Time `json:"taken"`

	// VolumeMode is Block, or empty for a filesystem.
	VolumeMode string `json:"volumeMode,omitempty"`

	// via is a node whose driver listed the snapshot.
	via string
}

// newSnapshotRow converts a snapshot that a node has reported.
func newSnapshotRow(node string, p report.Pool, s report.Snapshot) SnapshotRow {
	row := SnapshotRow{Namespace: cluster.NamespaceOf(s), Volume: s.Volume, Pool: p.Name, NameInPool: s.Name, Size: s.Size, Taken: s.Taken, VolumeMode: s.VolumeMode, via: node}
	row.Name = cluster.ShortName(row.Namespace, s.Name)
	_, row.Claim, _ = strings.Cut(s.Claim, "/")
	if p.Reach == backends.OwnNode {
		row.Node = node
	}
	return row
}

// SnapshotList is the report of snapshot ls.
type SnapshotList struct {
	Snapshots []SnapshotRow `json:"snapshots"`

	// Failures say where the list may be incomplete.
	Failures []cluster.Failure `json:"failures"`
}

// Snapshots returns the snapshots of a namespace's claims and inline volumes, oldest first. If namespace is empty, it
// returns those of every namespace.
func Snapshots(ctx context.Context, c *cluster.Cluster, namespace string) (SnapshotList, error) {
	reports, err := c.QueryNodes(ctx, report.Mounts)
	return snapshotsIn(reports, namespace), cmp.Or(err, c.CheckPoolExists(reports))
}

func snapshotsIn(reports []cluster.NodeResult, namespace string) SnapshotList {
	l := SnapshotList{Snapshots: []SnapshotRow{}, Failures: cluster.FailuresIn(reports)}
	seen := map[[3]string]bool{}
	for _, a := range reports {
		for _, p := range a.Pools {
			for _, s := range p.Snapshots {
				row := newSnapshotRow(a.Name, p, s)
				id := [3]string{row.Node, row.Pool, row.NameInPool}
				if row.Namespace != "" && row.Namespace == cmp.Or(namespace, row.Namespace) && !seen[id] {
					l.Snapshots, seen[id] = append(l.Snapshots, row), true
				}
			}
		}
	}
	slices.SortStableFunc(l.Snapshots, func(a, b SnapshotRow) int { return a.Taken.Compare(b.Taken) })
	return l
}

func (l SnapshotList) named(name string) []SnapshotRow {
	return slices.DeleteFunc(slices.Clone(l.Snapshots), func(s SnapshotRow) bool { return s.Name != name })
}

func findSnapshot(ctx context.Context, c *cluster.Cluster, namespace, name string) (SnapshotRow, error) {
	l, err := Snapshots(ctx, c, namespace)
	if err != nil {
		return SnapshotRow{}, err
	}
	found := l.named(name)
	if len(found) == 0 {
		missing := fmt.Errorf("namespace %s has no snapshot %s; `kubectl stowage snapshot ls -A` shows every namespace's", namespace, backends.Quote(name))
		return SnapshotRow{}, errors.Join(missing, l.Err())
	}
	if len(found) > 1 {
		var places []string
		for _, s := range found {
			places = append(places, fmt.Sprintf("%s in pool %s on node %s", s.NameInPool, s.Pool, s.via))
		}
		return SnapshotRow{}, fmt.Errorf("namespace %s has several snapshots %q: %s; choose with --node and --pool, or use `kubectl stowage exec`", namespace, name, strings.Join(places, ", "))
	}
	return found[0], nil
}

// Print writes a table.
func (l SnapshotList) Print(w io.Writer) {
	fmt.Fprintln(w, "NAMESPACE\tNAME\tCLAIM OR VOLUME\tNODE\tPOOL\tSIZE\tTAKEN")
	for _, s := range l.Snapshots {
		commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", s.Namespace, s.Name, cmp.Or(s.Claim, s.Volume), cmp.Or(s.Node, "-"), s.Pool, backends.FormatSize(s.Size), s.Taken.Format(time.RFC3339))
	}
}

// Err returns an error if the list may be incomplete.
func (l SnapshotList) Err() error { return cluster.Incomplete(l.Failures) }
