package cluster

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

// nameInPool prefixes a snapshot's name with its namespace, so that namespaces cannot collide. The result is
// unambiguous because a namespace has no dot.
func nameInPool(namespace, name string) string { return namespace + "." + name }

// namespaceOf returns the namespace of the claim or inline volume that a snapshot was taken of. It never trusts the
// snapshot's name. It returns "" for a snapshot of a volume that was created by hand.
func namespaceOf(s report.Snapshot) string {
	if namespace, _, found := strings.Cut(cmp.Or(s.Claim, s.Volume), "/"); found && !strings.Contains(namespace, ":") {
		return namespace
	}
	return ""
}

// newSnapshotRow converts a snapshot that a node has reported.
func newSnapshotRow(node string, p report.Pool, s report.Snapshot) SnapshotRow {
	row := SnapshotRow{Namespace: namespaceOf(s), Volume: s.Volume, Pool: p.Name, NameInPool: s.Name, Size: s.Size, Taken: s.Taken, VolumeMode: s.VolumeMode, via: node}
	row.Name = row.shortName(s.Name)
	_, row.Claim, _ = strings.Cut(s.Claim, "/")
	if p.Reach == backends.OwnNode {
		row.Node = node
	}
	return row
}

// shortName removes the snapshot's namespace from a name in the pool.
func (s SnapshotRow) shortName(inPool string) string {
	return cmp.Or(strings.TrimPrefix(inPool, nameInPool(s.Namespace, "")), inPool)
}

// SnapshotList is the report of snapshot ls.
type SnapshotList struct {
	Snapshots []SnapshotRow `json:"snapshots"`

	// Failures say where the list may be incomplete.
	Failures []Failure `json:"failures"`
}

// Snapshots returns the snapshots of a namespace's claims and inline volumes, oldest first. If namespace is empty, it
// returns those of every namespace.
func (c *Cluster) Snapshots(ctx context.Context, namespace string) (SnapshotList, error) {
	reports, err := c.queryNodes(ctx, report.Mounts)
	return snapshotsIn(reports, namespace), cmp.Or(err, c.checkPoolExists(reports))
}

func snapshotsIn(reports []nodeResult, namespace string) SnapshotList {
	l := SnapshotList{Snapshots: []SnapshotRow{}, Failures: failuresIn(reports)}
	seen := map[[3]string]bool{}
	for _, a := range reports {
		for _, p := range a.Pools {
			for _, s := range p.Snapshots {
				row := newSnapshotRow(a.name, p, s)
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

func (c *Cluster) findSnapshot(ctx context.Context, namespace, name string) (SnapshotRow, error) {
	l, err := c.Snapshots(ctx, namespace)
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
func (l SnapshotList) Err() error { return Listing{Failures: l.Failures}.Err() }
