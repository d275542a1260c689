package cluster

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/report"
)

// PoolRow is one pool on one node. A node that does not answer has one row, with an empty Pool.
type PoolRow struct {
	Node    string `json:"node"`
	Pool    string `json:"pool,omitempty"`
	Backend string `json:"backend,omitempty"`

	// Size is the size of the pool's filesystem, and Reserved the sum of its volumes' sizes. Each field is nil if it is
	// not known.
	Size     *int64 `json:"size,omitempty"`
	Reserved *int64 `json:"reserved,omitempty"`
	Free     *int64 `json:"free,omitempty"`
	Volumes  *int   `json:"volumes,omitempty"`

	// SharesDiskWith lists the node's other pools on the same filesystem, which share Size and Free with this one.
	SharesDiskWith []string `json:"sharesDiskWith,omitempty"`

	Healthy      bool   `json:"healthy"`
	TakesVolumes bool   `json:"takesVolumes"`
	Problem      string `json:"problem,omitempty"`

	device string
}

// PoolRows is the report of df.
type PoolRows []PoolRow

// Space measures each pool on each node.
func (c *Cluster) Space(ctx context.Context) (PoolRows, error) {
	reports, err := c.QueryNodes(ctx, report.Space)
	if err = cmp.Or(err, c.CheckPoolExists(reports)); err != nil {
		return nil, err
	}
	rows := PoolRows{}
	for _, a := range reports {
		if a.Err != nil {
			rows = append(rows, PoolRow{Node: a.Name, Problem: a.Err.Error()})
		}
		for _, p := range a.Pools {
			rows = append(rows, NewPoolRow(a, p))
		}
	}
	return rows, nil
}

// NewPoolRow summarises one pool of a node's report.
func NewPoolRow(a NodeResult, p report.Pool) PoolRow {
	row := PoolRow{Node: a.Name, Pool: p.Name, Backend: p.Disk.Backend, Size: p.Disk.Total, Free: p.Disk.Free, device: p.Disk.Device}
	row.Problem = cmp.Or(p.InstallError, p.Error, p.Disk.Problem)
	row.TakesVolumes = row.Problem == "" && p.Served && p.Chosen && p.Installed &&
		!slices.ContainsFunc(a.Findings, func(f report.Finding) bool { return f.Check == "api" })
	for _, f := range p.Findings {
		if f.Severity == backends.Fault {
			row.Problem = cmp.Or(row.Problem, f.Subject+": "+f.Problem)
		}
	}
	if !p.Installed {
		row.Problem = cmp.Or(row.Problem, "it is not installed yet")
	} else if p.Error == "" {
		row.Reserved, row.Volumes = new(int64), new(len(p.Volumes))
		for _, v := range p.Volumes {
			*row.Reserved += v.Size
		}
	}
	row.Healthy = row.Problem == ""
	for _, other := range a.Pools {
		if other.Name != p.Name && p.Disk.Device != "" && other.Disk.Device == p.Disk.Device {
			row.SharesDiskWith = append(row.SharesDiskWith, other.Name)
		}
	}
	return row
}

func (r PoolRow) status() string {
	notes := []string{"healthy"}
	switch {
	case r.Pool == "":
		return "unknown: " + r.Problem
	case !r.Healthy:
		return "unhealthy: " + r.Problem
	case !r.TakesVolumes:
		notes = append(notes, "takes no claims")
	}
	if len(r.SharesDiskWith) > 0 {
		notes = append(notes, "shares its disk with "+strings.Join(r.SharesDiskWith, ", "))
	}
	return strings.Join(notes, "; ")
}

// Print writes a table, and a total for the nodes' local disks that counts each disk once.
func (rows PoolRows) Print(w io.Writer) {
	type disk struct{ size, free int64 }
	disks := map[string]disk{}
	fmt.Fprintln(w, "NODE\tPOOL\tBACKEND\tSIZE\tRESERVED\tFREE\tVOLUMES\tSTATUS")
	for _, r := range rows {
		volumes := "-"
		if r.Volumes != nil {
			volumes = strconv.Itoa(*r.Volumes)
		}
		commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", r.Node, cmp.Or(r.Pool, "-"), cmp.Or(r.Backend, "-"),
			commandline.SizeIfKnown(r.Size), commandline.SizeIfKnown(r.Reserved), commandline.SizeIfKnown(r.Free), volumes, commandline.OneLine(r.status()))
		if id := r.Node + " " + r.device; r.device != "" && r.Size != nil && r.Free != nil {
			disks[id] = disk{*r.Size, max(disks[id].free, *r.Free)}
		}
	}
	var total disk
	for d := range maps.Values(disks) {
		total.size, total.free = total.size+d.size, total.free+d.free
	}
	if len(disks) > 0 {
		fmt.Fprintf(w, "\nThe nodes' disks, each counted once, have %s free of %s.\n", backends.FormatSize(total.free), backends.FormatSize(total.size))
	}
}

// Err returns an error if any node did not answer. An unhealthy pool is not an error.
func (rows PoolRows) Err() error {
	silent := slices.DeleteFunc(slices.Clone(rows), func(r PoolRow) bool { return r.Pool != "" })
	if len(silent) > 0 {
		return fmt.Errorf("%d of the nodes did not answer, such as %s", len(silent), silent[0].Node)
	}
	return nil
}
