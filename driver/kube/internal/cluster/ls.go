package cluster

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

// Kind says how a volume is reached.
type Kind string

// The kinds.
const (
	Claimed  Kind = "claim"    // a bound PV, or a claim that is about to have one
	Unbound  Kind = "pv"       // a PV with no claim
	Inline   Kind = "inline"   // defined in a pod's spec
	Named    Kind = "named"    // created by hand, and mounted by its name
	Snapshot Kind = "snapshot" // a snapshot
	Orphan   Kind = "orphan"   // created for a claim, but nothing refers to it now
	Stray    Kind = "stray"    // its PV names another node
	Missing  Kind = "missing"  // a PV whose node does not have its volume
	Unknown  Kind = "unknown"  // a PV whose node or pool did not answer
)

// VolumeRow is a volume or a snapshot. For a shared pool, Node lists the nodes that have it mounted.
type VolumeRow struct {
	Node    string           `json:"node,omitempty"`
	Pool    string           `json:"pool"`
	Name    string           `json:"name"`
	Kind    Kind             `json:"kind"`
	Size    int64            `json:"size"`
	Used    *int64           `json:"used,omitempty"`
	Inodes  *backends.Inodes `json:"inodes,omitempty"`
	Mounted bool             `json:"mounted"`

	// Claim is the current claim or, for an orphan or an unbound PV, the last one. For a snapshot it is the claim at
	// the time, and Source is the volume.
	Claim  string `json:"claim,omitempty"`
	Source string `json:"source,omitempty"`

	namespace string
}

// Listing is the report of ls.
type Listing struct {
	Volumes []VolumeRow `json:"volumes"`

	// Failures say where the list may be incomplete.
	Failures []Failure `json:"failures"`
}

// List returns the volumes and snapshots that the nodes have, and the PVs whose volumes they should have. If namespace
// is not empty, it returns only that namespace's.
func (c *Cluster) List(ctx context.Context, namespace string) (Listing, error) {
	l, reports, err := c.Inventory(ctx, report.Volumes)
	l.Volumes = slices.DeleteFunc(l.Volumes, func(r VolumeRow) bool { return namespace != "" && r.namespace != namespace })
	return l, cmp.Or(err, c.CheckPoolExists(reports))
}

// Objects holds the cluster's PVs, by POOL/VOLUME, and its claims, by NAMESPACE/NAME.
type Objects struct {
	Volumes map[string]*corev1.PersistentVolume
	Claims  map[string]*corev1.PersistentVolumeClaim
}

// ListObjects lists all claims, and the PVs of the pools that the command includes.
func (c *Cluster) ListObjects(ctx context.Context) (Objects, error) {
	o := Objects{map[string]*corev1.PersistentVolume{}, map[string]*corev1.PersistentVolumeClaim{}}
	// List the claims first. Any that is bound by then has its PV in the second list.
	claims, err := c.Client.CoreV1().PersistentVolumeClaims(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return o, err
	}
	for i, claim := range claims.Items {
		o.Claims[claim.Namespace+"/"+claim.Name] = &claims.Items[i]
	}
	volumes, err := c.ListPVs(ctx)
	for i := range volumes {
		name, _ := c.PoolOf(&volumes[i])
		o.Volumes[name+"/"+pvsource.VolumeOf(&volumes[i])] = &volumes[i]
	}
	return o, err
}

// Inventory matches the nodes' volumes with the cluster's PVs. It lists the PVs both before and after querying the
// nodes, so that a volume created or deleted meanwhile is not reported as missing or as an orphan.
func (c *Cluster) Inventory(ctx context.Context, topic report.Topic) (Listing, []NodeResult, error) {
	before, err := c.ListObjects(ctx)
	if err != nil {
		return Listing{}, nil, err
	}
	reports, err := c.QueryNodes(ctx, topic)
	if err != nil {
		return Listing{}, nil, err
	}
	after, err := c.ListObjects(ctx)
	return c.merge(reports, before, after), reports, err
}

func (c *Cluster) merge(reports []NodeResult, before, after Objects) Listing {
	l := Listing{Volumes: []VolumeRow{}, Failures: FailuresIn(reports)}
	shared, answered := map[string]int{}, map[string]bool{}
	for _, a := range reports {
		for _, p := range a.Pools {
			answered[a.Name+"/"+p.Name] = p.Error == "" && p.Installed
			for _, row := range RowsOf(a.Name, p, before, after) {
				id := fmt.Sprint(p.Name, "/", row.Kind == Snapshot, "/", row.Name)
				if i, isListed := shared[id]; isListed && p.Reach != backends.OwnNode {
					l.Volumes[i].addMount(row)
					continue
				}
				shared[id] = len(l.Volumes)
				l.Volumes = append(l.Volumes, row)
			}
		}
	}
	l.Volumes = append(l.Volumes, c.unlisted(l.Volumes, answered, before, after)...)
	slices.SortFunc(l.Volumes, func(a, b VolumeRow) int {
		return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.Pool, b.Pool), cmp.Compare(a.Name, b.Name))
	})
	return l
}

func (r *VolumeRow) addMount(other VolumeRow) {
	if other.Mounted {
		r.Node, r.Mounted = strings.TrimPrefix(r.Node+","+other.Node, ","), true
		r.Used, r.Inodes = cmp.Or(other.Used, r.Used), cmp.Or(other.Inodes, r.Inodes)
	}
}

// RowsOf classifies the volumes and snapshots of one pool on one node.
func RowsOf(node string, p report.Pool, before, after Objects) (rows []VolumeRow) {
	namespaces := map[string]string{}
	for _, v := range p.Volumes {
		row := VolumeRow{Node: node, Pool: p.Name, Name: v.Name, Size: v.Size, Used: v.Used, Inodes: v.Inodes, Mounted: len(v.Mounts) > 0, Claim: v.Claim}
		pv := cmp.Or(after.Volumes[p.Name+"/"+v.Name], before.Volumes[p.Name+"/"+v.Name])
		switch {
		case strings.Contains(v.Name, "/"):
			row.Kind = Inline
		case pv == nil && agent.IsOrphan(v.Name, v.Claim, after.Claims[v.Claim]):
			row.Kind = Orphan
		case pv != nil && cmp.Or(pv.Annotations[agent.NodeAnnotation], node) != node:
			row.Kind = Stray
		case pv != nil && pv.Status.Phase != corev1.VolumeBound && pv.Status.Phase != corev1.VolumePending:
			row.Kind, row.Claim = Unbound, cmp.Or(ClaimOf(pv), v.Claim)
		case pv != nil:
			row.Kind, row.Claim = Claimed, ClaimOf(pv)
		case v.Claim != "":
			row.Kind = Claimed
		default:
			row.Kind = Named
		}
		row.namespace, _, _ = strings.Cut(cmp.Or(row.Claim, v.Owner), "/")
		namespaces[v.Name] = row.namespace
		rows = append(rows, row)
	}
	for _, s := range p.Snapshots {
		rows = append(rows, VolumeRow{Node: node, Pool: p.Name, Name: s.Name, Kind: Snapshot, Size: s.Size, Claim: s.Claim, Source: s.Volume, namespace: cmp.Or(NamespaceOf(s), namespaces[s.Volume])})
	}
	for i := range rows {
		if p.Reach != backends.OwnNode && !rows[i].Mounted {
			rows[i].Node = ""
		}
	}
	return rows
}

// unlisted returns a row for each node-local PV whose volume its node did not list.
func (c *Cluster) unlisted(listed []VolumeRow, answered map[string]bool, before, after Objects) (rows []VolumeRow) {
	shown := map[string]bool{}
	for _, r := range listed {
		shown[r.Node+"/"+r.Pool+"/"+r.Name] = r.Kind != Snapshot || shown[r.Node+"/"+r.Pool+"/"+r.Name]
	}
	for id, pv := range after.Volumes {
		node := c.NodeOfVolume(pv)
		if node == "" || !c.IncludesNode(node) || shown[node+"/"+id] || before.Volumes[id] == nil {
			continue
		}
		name, _ := c.PoolOf(pv)
		row := VolumeRow{Node: node, Pool: name, Name: pvsource.VolumeOf(pv), Kind: Unknown, Size: pv.Spec.Capacity.Storage().Value(), Claim: ClaimOf(pv)}
		if answered[node+"/"+name] {
			row.Kind = Missing
		}
		row.namespace, _, _ = strings.Cut(row.Claim, "/")
		if !IsBeingDeleted(*pv) || row.Kind == Unknown {
			rows = append(rows, row)
		}
	}
	return rows
}

// NodeOfVolume returns the node of a PV's volume, or "" in a shared pool. For a static PV it uses the node affinity, if
// that names exactly one node.
func (c *Cluster) NodeOfVolume(pv *corev1.PersistentVolume) string {
	if node := pv.Annotations[agent.NodeAnnotation]; node != "" {
		return node
	}
	name, _ := c.PoolOf(pv)
	spec, err := pool.Parse([]byte(c.Pools[name]))
	if hostname := HostnameOf(pv); err == nil && spec.Kind.Reach == backends.OwnNode && c.Agents[hostname] != nil {
		return hostname
	}
	return ""
}

// HostnameOf returns the hostnames that a PV's node affinity allows, joined by commas.
func HostnameOf(pv *corev1.PersistentVolume) string {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return ""
	}
	var hostnames []string
	for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
		for _, r := range term.MatchExpressions {
			if r.Key == corev1.LabelHostname && r.Operator == corev1.NodeSelectorOpIn {
				hostnames = append(hostnames, r.Values...)
			}
		}
	}
	return strings.Join(hostnames, ",")
}

// Print writes a table.
func (l Listing) Print(w io.Writer) {
	fmt.Fprintln(w, "NODE\tPOOL\tNAME\tKIND\tSIZE\tUSED\tINODES\tMOUNTED\tCLAIM OR SOURCE")
	for _, r := range l.Volumes {
		inodes, mounted := "-", map[bool]string{true: "yes", false: "no"}[r.Mounted]
		if r.Inodes != nil && r.Inodes.Total > 0 {
			inodes = fmt.Sprintf("%d%%", 100*r.Inodes.Used/r.Inodes.Total)
		}
		if r.Kind == Unknown {
			mounted = "-"
		}
		commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", cmp.Or(r.Node, "-"), r.Pool, r.Name, r.Kind,
			backends.FormatSize(r.Size), commandline.SizeIfKnown(r.Used), inodes, mounted, cmp.Or(r.Claim, r.Source, "-"))
	}
}

// IsBeingDeleted reports whether a PV is waiting for its provisioner to delete it.
func IsBeingDeleted(pv corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

// Err returns an error if the list may be incomplete.
func (l Listing) Err() error { return Incomplete(l.Failures) }
