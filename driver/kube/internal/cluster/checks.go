package cluster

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
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/report"
	"stowage/driver/pool"
)

// diagnoseAgents reports a cluster with no agents, and pools whose labels match no node.
func (c *Cluster) diagnoseAgents(ctx context.Context, d *Diagnosis) error {
	if c.daemonSet == nil {
		d.add("", "", backends.Fault, "agent", c.namespace+"/"+pool.Vendor, "no agent runs, so no volume is made or deleted", "install Stowage again")
		return nil
	}
	nodes, err := c.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(c.pools)) {
		spec, err := pool.Parse([]byte(c.pools[name]))
		isChosen := func(node corev1.Node) bool { return c.agents[node.Name] != nil && spec.Nodes.Match(node.Labels) }
		if err == nil && c.includesPool(name) && len(spec.Nodes) > 0 && !slices.ContainsFunc(nodes.Items, isChosen) { // the agents report an invalid pool file
			d.add("", name, backends.Fault, "nodes", name, "no node with an agent has the labels "+labels.Set(spec.Nodes).String(), "label a node, or correct nodes in the pool")
		}
	}
	return nil
}

// diagnoseClasses reports StorageClasses that no agent serves, and those whose claims would all be refused.
func (c *Cluster) diagnoseClasses(ctx context.Context, d *Diagnosis) error {
	classes, err := c.Client.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, class := range classes.Items {
		kind, isOurs := pvsource.OfProvisioner(class.Provisioner)
		name := kind.Pool
		if !isOurs || !c.includesPool(name) {
			continue
		}
		if !c.hasPool(name) {
			d.add("", name, backends.Fault, "class", class.Name, "no agent serves its pool, so its claims wait, and its released volumes stay",
				"install Stowage again with that pool, or run `kubectl stowage uninstall --pool "+name+"`")
		} else if kind.CSI && !c.csiPools()[name].CSI {
			d.add("", name, backends.Fault, "class", class.Name, "its pool has no CSI driver, so its claims wait", "give the pool `csi: true`, or delete the class")
		} else if err := agent.CheckClass(&class); err != nil {
			d.add("", name, backends.Fault, "class", class.Name, "its claims are refused: "+err.Error(), "make the class anew")
		}
	}
	return nil
}

// diagnoseVolumes compares the PVs with the volumes that the nodes have.
func (c *Cluster) diagnoseVolumes(ctx context.Context, d *Diagnosis, reports []nodeResult) error {
	responsive := c.responsive(reports)
	if c.Node != "" && responsive.agents[c.Node] == nil {
		return nil
	}
	moving, err := c.listMoveSources(ctx)
	if err != nil {
		return err
	}
	// Skip the source PV of a move whose copy is committed. Its claim now belongs to the copy, so the usual advice to
	// delete the claim would lose data. diagnoseMoves reports these.
	moving = slices.DeleteFunc(moving, func(pv corev1.PersistentVolume) bool { r, _ := recordOf(&pv); return r == nil || r.Copy == nil })
	l, _, err := responsive.inventory(ctx, report.Mounts)
	for _, v := range l.Volumes {
		switch node := v.Node; {
		case slices.ContainsFunc(moving, func(pv corev1.PersistentVolume) bool { return pv.Name == v.Name }):
		case v.Kind == Orphan:
			d.add(node, v.Pool, backends.Warning, "orphans", v.Name, "it was made for claim "+v.Claim+", and has no PersistentVolume",
				fmt.Sprintf("keep it or, to lose its data, run `kubectl stowage exec --node %s --pool %s -- rm %s`", anyNode(node, reports, v.Pool), v.Pool, v.Name))
		case v.Kind == Stray:
			d.add(node, v.Pool, backends.Warning, "volumes", v.Name, "its PV names another node, so no pod can reach this volume, which may be the only one with the data",
				"see whether `kubectl stowage ls` shows it on that node too; if so this one is a leftover, and otherwise give this node its old name back")
		case v.Kind == Unknown && lacksDriver(reports, node, v.Pool):
			d.add(node, v.Pool, backends.Fault, "volumes", v.Name, "its node has no driver for its pool, so claim "+v.Claim+" cannot be mounted", "install the pool again, or give the node its labels")
		case v.Kind == Missing:
			d.add(node, v.Pool, backends.Fault, "volumes", v.Name, "the node does not have the volume of this PV, whose claim is "+v.Claim, "restore the pool's disk, or delete the claim")
		case v.Kind == Unknown && c.agents[node] == nil && c.daemonSet != nil:
			d.add(node, v.Pool, backends.Fault, "volumes", v.Name, "its node has left the cluster, or has no agent",
				"bring that back or, to give up the data, delete claim "+v.Claim+" and run `kubectl stowage volumes destroy --force "+v.Name+"`")
		}
	}
	return err
}

func lacksDriver(reports []nodeResult, node, poolName string) bool {
	return slices.ContainsFunc(reports, func(a nodeResult) bool { return a.name == node && a.err == nil && !a.has(poolName) })
}

// has reports whether a pool's driver is installed on the node.
func (a nodeResult) has(poolName string) bool {
	return slices.ContainsFunc(a.Pools, func(p report.Pool) bool { return p.Name == poolName && p.Installed })
}

// anyNode returns node or, if that is empty as for a shared pool, any node that has the pool.
func anyNode(node string, reports []nodeResult, poolName string) string {
	for _, a := range reports {
		if node == "" && a.has(poolName) {
			return a.name
		}
	}
	return node
}

// diagnoseClaims reports the latest warning event of each claim that has been pending for a while. A claim that is only
// waiting for its first pod has none.
func (c *Cluster) diagnoseClaims(ctx context.Context, d *Diagnosis) error {
	const longWait = 10 * time.Second
	if c.Node != "" {
		return nil
	}
	o, err := c.listObjects(ctx)
	if err != nil {
		return err
	}
	classes, err := c.Client.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	poolOfClass := map[string]string{}
	for _, class := range classes.Items {
		if kind, isOurs := pvsource.OfProvisioner(class.Provisioner); isOurs && c.includesPool(kind.Pool) {
			poolOfClass[class.Name] = kind.Pool
		}
	}
	for _, key := range slices.Sorted(maps.Keys(o.claims)) {
		claim := o.claims[key]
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
			d.add("", poolOfClass[*claim.Spec.StorageClassName], backends.Warning, "claims", key, "it is not bound: "+last.Message, "remove that cause, or delete the claim")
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

// diagnoseMoves reports each unfinished move. One that is keeping pods from starting is a fault, unless it may still be
// running.
func (c *Cluster) diagnoseMoves(ctx context.Context, d *Diagnosis) error {
	const longSilence = time.Minute // allows for clock skew
	sources, err := c.listMoveSources(ctx)
	for i := range sources {
		r, err := recordOf(&sources[i])
		if err != nil {
			d.add("", "", backends.Fault, "moves", sources[i].Name, err.Error(), "finish the move with that version")
		}
		if r == nil || !c.includesNode(r.From.Node) && !c.includesNode(r.To.Node) || !c.includesPool(r.From.Pool) && !c.includesPool(r.To.Pool) {
			continue
		}
		severity, state := backends.Warning, "was left unfinished"
		isRecent := r.Run != "" && time.Since(r.Renewed) < longSilence
		if isRecent {
			state = "is under way, or has just been left unfinished"
		}
		if r.OldPolicy != "" && !r.Switched {
			if state += ", and its pods may be stopped or unable to start"; !isRecent {
				severity = backends.Fault
			}
		}
		d.add("", "", severity, "moves", r.Claim.Namespace+"/"+r.Claim.Name, "its move to "+r.To.String()+" "+state, "run `"+r.Command+"` again")
	}
	return err
}
