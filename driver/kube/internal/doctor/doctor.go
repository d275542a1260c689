package doctor

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/migrate"
	"stowage/driver/kube/internal/report"
)

// Run runs doctor on every node, and checks the cluster's objects against what the nodes have.
func Run(ctx context.Context, c *cluster.Cluster, fix bool) (cluster.Diagnosis, error) {
	d, topic := cluster.Diagnosis{Findings: []cluster.Finding{}}, report.Doctor
	if fix {
		topic = report.Fix
	}
	// A pool that is gone from the nodes may still have a class or PVs, so an unknown --pool is checked last.
	reports, err := c.QueryNodes(ctx, topic)
	if err != nil {
		return d, err
	}
	for _, a := range reports {
		diagnoseNode(c, &d, a)
	}
	if err := cmp.Or(diagnoseAgents(ctx, c, &d), diagnoseControllerManagers(ctx, c, &d), diagnoseClasses(ctx, c, &d), diagnoseCSI(ctx, c, &d),
		diagnoseVolumes(ctx, c, &d, reports), diagnoseClaims(ctx, c, &d), migrate.DiagnoseMoves(ctx, c, &d), migrate.DiagnoseConversions(ctx, c, &d)); err != nil {
		return d, err
	}
	if !slices.ContainsFunc(d.Findings, func(f cluster.Finding) bool { return f.Pool != "" }) {
		err = c.CheckPoolExists(reports)
	}
	d.Healthy = !slices.ContainsFunc(d.Findings, func(f cluster.Finding) bool { return f.Severity == backends.Fault })
	return d, err
}

func diagnoseNode(c *cluster.Cluster, d *cluster.Diagnosis, a cluster.NodeResult) {
	if a.Err != nil {
		d.Add(a.Name, "", backends.Fault, "agent", a.Name, "nothing on it was checked: "+a.Err.Error(), "bring back the node and its agent")
		return
	}
	for _, f := range a.Findings {
		d.Findings = append(d.Findings, cluster.Finding{Node: a.Name, Finding: f})
	}
	for _, p := range a.Pools {
		switch {
		case p.InstallError != "":
			d.Add(a.Name, p.Name, backends.Fault, "installation", p.Name, "the agent cannot install it, so it takes no new volumes: "+p.InstallError, "remove that cause; the agent tries again by itself")
		case p.Chosen && !p.Installed:
			d.Add(a.Name, p.Name, backends.Fault, "installation", p.Name, "the node should have its driver, and does not", "wait for the agent, which tries every five minutes, or delete its pod")
		case !p.Served && !c.HasPool(p.Name):
			d.Add(a.Name, p.Name, backends.Warning, "installation", p.Name, "the node has its driver, but the agent does not serve it",
				"install Stowage again with that pool, or run `kubectl stowage uninstall --pool "+p.Name+"`")
		}
		if p.Error != "" {
			d.Add(a.Name, p.Name, backends.Fault, "driver", p.Name, p.Error, "see the node's dmesg, and the pool's disk and servers")
		}
		for _, f := range p.Findings {
			if !strings.Contains(p.InstallError, f.Problem) {
				d.Findings = append(d.Findings, cluster.Finding{Node: a.Name, Pool: p.Name, Finding: f})
			}
		}
	}
}
