package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"

	"stowage/backends"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/migrate"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

// diagnoseAgents reports a cluster with no agents, and pools whose labels match no node.
func diagnoseAgents(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis) error {
	if c.DaemonSet == nil {
		d.Add("", "", backends.Fault, "agent", c.AgentNamespace+"/"+pool.Vendor, "no agent runs, so no volume is made or deleted", "install Stowage again")
		return nil
	}
	nodes, err := c.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(c.Pools)) {
		spec, err := pool.Parse([]byte(c.Pools[name]))
		isChosen := func(node corev1.Node) bool { return c.Agents[node.Name] != nil && spec.Nodes.Match(node.Labels) }
		if err == nil && c.IncludesPool(name) && len(spec.Nodes) > 0 && !slices.ContainsFunc(nodes.Items, isChosen) { // the agents report an invalid pool file
			d.Add("", name, backends.Fault, "nodes", name, "no node with an agent has the labels "+labels.Set(spec.Nodes).String(), "label a node, or correct nodes in the pool")
		}
	}
	return nil
}

// diagnoseClasses reports StorageClasses that no agent serves, and those whose claims would all be refused.
func diagnoseClasses(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis) error {
	classes, err := c.Client.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, class := range classes.Items {
		kind, isOurs := pvsource.OfProvisioner(class.Provisioner)
		name := kind.Pool
		if !isOurs || !c.IncludesPool(name) {
			continue
		}
		if !c.HasPool(name) {
			d.Add("", name, backends.Fault, "class", class.Name, "no agent serves its pool, so its claims wait, and its released volumes stay",
				"install Stowage again with that pool, or run `kubectl stowage uninstall --pool "+name+"`")
		} else if kind.CSI && !csiPools(c)[name].CSI {
			d.Add("", name, backends.Fault, "class", class.Name, "its pool has no CSI driver, so its claims wait", "give the pool `csi: true`, or delete the class")
		} else if err := agent.CheckClass(&class); err != nil {
			d.Add("", name, backends.Fault, "class", class.Name, "its claims are refused: "+err.Error(), "re-create the class")
		}
	}
	return nil
}

// diagnoseVolumes compares the PVs with the volumes that the nodes have.
func diagnoseVolumes(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis, reports []cluster.NodeResult) error {
	responsive := c.Responsive(reports)
	if c.Node != "" && responsive.Agents[c.Node] == nil {
		return nil
	}
	moving, err := migrate.CommittedSources(ctx, c)
	if err != nil {
		return err
	}
	// Skip the source PV of a move whose copy is committed. Its claim now belongs to the copy, so the usual advice to
	// delete the claim would lose data. DiagnoseMoves reports these.
	l, _, err := responsive.Inventory(ctx, report.Mounts)
	for _, v := range l.Volumes {
		switch node := v.Node; {
		case slices.ContainsFunc(moving, func(pv corev1.PersistentVolume) bool { return pv.Name == v.Name }):
		case v.Kind == cluster.Orphan:
			d.Add(node, v.Pool, backends.Warning, "orphans", v.Name, "it was made for claim "+v.Claim+", and has no PersistentVolume",
				fmt.Sprintf("keep it or, to lose its data, run `kubectl stowage exec --node %s --pool %s -- rm %s`", anyNode(node, reports, v.Pool), v.Pool, v.Name))
		case v.Kind == cluster.Stray:
			d.Add(node, v.Pool, backends.Warning, "volumes", v.Name, "its PV names another node, so no pod can reach this volume, which may be the only one with the data",
				"see whether `kubectl stowage ls` shows it on that node too; if so this one is a leftover, and otherwise give this node its old name back")
		case v.Kind == cluster.Unknown && lacksDriver(reports, node, v.Pool):
			d.Add(node, v.Pool, backends.Fault, "volumes", v.Name, "its node has no driver for its pool, so claim "+v.Claim+" cannot be mounted", "install the pool again, or give the node its labels")
		case v.Kind == cluster.Missing:
			d.Add(node, v.Pool, backends.Fault, "volumes", v.Name, "the node does not have the volume of this PV, whose claim is "+v.Claim, "restore the pool's disk, or delete the claim")
		case v.Kind == cluster.Unknown && c.Agents[node] == nil && c.DaemonSet != nil:
			d.Add(node, v.Pool, backends.Fault, "volumes", v.Name, "its node has left the cluster, or has no agent",
				"bring that back or, to give up the data, delete claim "+v.Claim+" and run `kubectl stowage volumes destroy --force "+v.Name+"`")
		}
	}
	return err
}

func lacksDriver(reports []cluster.NodeResult, node, poolName string) bool {
	return slices.ContainsFunc(reports, func(a cluster.NodeResult) bool { return a.Name == node && a.Err == nil && !a.HasDriver(poolName) })
}

// anyNode returns node or, if that is empty as for a shared pool, any node that has the pool.
func anyNode(node string, reports []cluster.NodeResult, poolName string) string {
	for _, a := range reports {
		if node == "" && a.HasDriver(poolName) {
			return a.Name
		}
	}
	return node
}

// diagnoseClaims reports the latest warning event of each claim that has been pending for a while. A claim that is only
// waiting for its first pod has none.
func diagnoseClaims(ctx context.Context, c *cluster.Cluster, d *cluster.Diagnosis) error {
	const longWait = 10 * time.Second
	if c.Node != "" {
		return nil
	}
	o, err := c.ListObjects(ctx)
	if err != nil {
		return err
	}
	classes, err := c.Client.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	poolOfClass := map[string]string{}
	for _, class := range classes.Items {
		if kind, isOurs := pvsource.OfProvisioner(class.Provisioner); isOurs && c.IncludesPool(kind.Pool) {
			poolOfClass[class.Name] = kind.Pool
		}
	}
	for _, key := range slices.Sorted(maps.Keys(o.Claims)) {
		claim := o.Claims[key]
		if claim.Spec.VolumeName != "" || claim.Spec.StorageClassName == nil || poolOfClass[*claim.Spec.StorageClassName] == "" || time.Since(claim.CreationTimestamp.Time) < longWait {
			continue
		}
		events, err := c.Client.CoreV1().Events(claim.Namespace).List(ctx, metav1.ListOptions{
			FieldSelector: fields.Set{"involvedObject.uid": string(claim.UID), "type": corev1.EventTypeWarning}.String(),
		})
		if err != nil {
			return err
		}
		if len(events.Items) > 0 {
			last := slices.MaxFunc(events.Items, func(a, b corev1.Event) int { return weight(a).Compare(weight(b)) })
			d.Add("", poolOfClass[*claim.Spec.StorageClassName], backends.Warning, "claims", key, "it is not bound: "+last.Message, "remove that cause, or delete the claim")
		}
	}
	return nil
}

// weight orders events by time, but puts NoProgress first, because any other warning is more informative.
func weight(e corev1.Event) time.Time {
	if e.Reason == agent.NoProgress {
		return time.Time{}
	}
	return e.LastTimestamp.Time
}
