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

// examineAgents finds a cluster with no agents, and pools that no node has.
func (c *Cluster) examineAgents(ctx context.Context, d *Diagnosis) error {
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
		if err == nil && c.looksAtPool(name) && len(spec.Nodes) > 0 && !slices.ContainsFunc(nodes.Items, isChosen) { // the agents tell of a bad file
			d.add("", name, backends.Fault, "nodes", name, "no node with an agent has the labels "+labels.Set(spec.Nodes).String(), "label a node, or correct nodes in the pool")
		}
	}
	return nil
}

// examineClasses finds a class that nothing serves, and one whose claims would all be refused.
func (c *Cluster) examineClasses(ctx context.Context, d *Diagnosis) error {
	classes, err := c.Client.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, class := range classes.Items {
		kind, isOurs := pvsource.OfProvisioner(class.Provisioner)
		name := kind.Pool
		if !isOurs || !c.looksAtPool(name) {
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

// examineVolumes compares the PVs with what the nodes hold.
func (c *Cluster) examineVolumes(ctx context.Context, d *Diagnosis, answers []answer) error {
	answering := c.answering(answers)
	if c.Node != "" && answering.agents[c.Node] == nil {
		return nil
	}
	moving, err := c.beingMoved(ctx)
	if err != nil {
		return err
	}
	// The claim has left such a PV, so advice to delete it would lose the copy. examineMoves tells of them.
	moving = slices.DeleteFunc(moving, func(pv corev1.PersistentVolume) bool { r, _ := recordOf(&pv); return r == nil || r.Copy == nil })
	l, _, err := answering.inventory(ctx, report.Mounts)
	for _, v := range l.Volumes {
		switch node := v.Node; {
		case slices.ContainsFunc(moving, func(pv corev1.PersistentVolume) bool { return pv.Name == v.Name }):
		case v.Kind == Orphan:
			d.add(node, v.Pool, backends.Warning, "orphans", v.Name, "it was made for claim "+v.Claim+", and has no PersistentVolume",
				fmt.Sprintf("keep it or, to lose its data, run `kubectl stowage exec --node %s --pool %s -- rm %s`", anyNode(node, answers, v.Pool), v.Pool, v.Name))
		case v.Kind == Stray:
			d.add(node, v.Pool, backends.Warning, "volumes", v.Name, "its PV names another node, so no pod can reach this volume, which may be the only one with the data",
				"see whether `kubectl stowage ls` shows it on that node too; if so this one is a leftover, and otherwise give this node its old name back")
		case v.Kind == Unknown && lacksDriver(answers, node, v.Pool):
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

func lacksDriver(answers []answer, node, poolName string) bool {
	return slices.ContainsFunc(answers, func(a answer) bool { return a.name == node && a.err == nil && !a.has(poolName) })
}

func (a answer) has(poolName string) bool {
	return slices.ContainsFunc(a.Pools, func(p report.Pool) bool { return p.Name == poolName && p.Installed })
}

// anyNode returns node or, for a shared pool, one that has the pool.
func anyNode(node string, answers []answer, poolName string) string {
	for _, a := range answers {
		if node == "" && a.has(poolName) {
			return a.name
		}
	}
	return node
}

// examineClaims shows the last warning of each claim that has waited for a while. One that only waits for its first pod has none.
func (c *Cluster) examineClaims(ctx context.Context, d *Diagnosis) error {
	const longWait = 10 * time.Second
	if c.Node != "" {
		return nil
	}
	o, err := c.objects(ctx)
	if err != nil {
		return err
	}
	classes, err := c.Client.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	poolOfClass := map[string]string{}
	for _, class := range classes.Items {
		if kind, isOurs := pvsource.OfProvisioner(class.Provisioner); isOurs && c.looksAtPool(kind.Pool) {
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

// weight is an event's time, unless any other would say more.
func weight(e corev1.Event) time.Time {
	if e.Reason == agent.NoProgress {
		return time.Time{}
	}
	return e.LastTimestamp.Time
}

// examineMoves names each move that has not ended. One that keeps pods from starting is a fault, unless it may still be running.
func (c *Cluster) examineMoves(ctx context.Context, d *Diagnosis) error {
	const longSilence = time.Minute // allows for a clock that differs
	sources, err := c.beingMoved(ctx)
	for i := range sources {
		r, err := recordOf(&sources[i])
		if err != nil {
			d.add("", "", backends.Fault, "moves", sources[i].Name, err.Error(), "finish the move with that version")
		}
		if r == nil || !c.looksAtNode(r.From.Node) && !c.looksAtNode(r.To.Node) || !c.looksAtPool(r.From.Pool) && !c.looksAtPool(r.To.Pool) {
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
