package cluster

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/report"
)

// Finding is a problem with the cluster's objects, a node, or a pool on a node.
type Finding struct {
	Node string `json:"node,omitempty"`
	Pool string `json:"pool,omitempty"`
	report.Finding
}

// Diagnosis is the report of doctor.
type Diagnosis struct {
	Healthy  bool      `json:"healthy"`
	Findings []Finding `json:"findings"`
}

// add appends a finding. node and poolName are empty if it is not about one.
func (d *Diagnosis) add(node, poolName string, severity backends.Severity, check, subject, problem, remedy string) {
	finding := backends.Finding{Check: check, Subject: subject, Severity: severity, Problem: problem, Remedy: remedy}
	d.Findings = append(d.Findings, Finding{node, poolName, report.Finding{Finding: finding}})
}

// Diagnose runs doctor on every node, and checks the cluster's objects against what the nodes have.
func (c *Cluster) Diagnose(ctx context.Context, fix bool) (Diagnosis, error) {
	d, topic := Diagnosis{Findings: []Finding{}}, report.Doctor
	if fix {
		topic = report.Fix
	}
	// A pool that is gone from the nodes may still have a class or PVs, so an unknown --pool is checked last.
	reports, err := c.queryNodes(ctx, topic)
	if err != nil {
		return d, err
	}
	for _, a := range reports {
		c.diagnoseNode(&d, a)
	}
	if err := cmp.Or(c.diagnoseAgents(ctx, &d), c.diagnoseControllerManagers(ctx, &d), c.diagnoseClasses(ctx, &d), c.diagnoseCSI(ctx, &d),
		c.diagnoseVolumes(ctx, &d, reports), c.diagnoseClaims(ctx, &d), c.diagnoseMoves(ctx, &d), c.diagnoseConversions(ctx, &d)); err != nil {
		return d, err
	}
	if !slices.ContainsFunc(d.Findings, func(f Finding) bool { return f.Pool != "" }) {
		err = c.checkPoolExists(reports)
	}
	d.Healthy = !slices.ContainsFunc(d.Findings, func(f Finding) bool { return f.Severity == backends.Fault })
	return d, err
}

func (c *Cluster) diagnoseNode(d *Diagnosis, a nodeResult) {
	if a.err != nil {
		d.add(a.name, "", backends.Fault, "agent", a.name, "nothing on it was examined: "+a.err.Error(), "bring back the node and its agent")
		return
	}
	for _, f := range a.Findings {
		d.Findings = append(d.Findings, Finding{Node: a.name, Finding: f})
	}
	for _, p := range a.Pools {
		switch {
		case p.InstallError != "":
			d.add(a.name, p.Name, backends.Fault, "installation", p.Name, "the agent cannot install it, so it takes no new volumes: "+p.InstallError, "remove that cause; the agent tries again by itself")
		case p.Chosen && !p.Installed:
			d.add(a.name, p.Name, backends.Fault, "installation", p.Name, "the node ought to have its driver, and does not", "wait for the agent, which tries every five minutes, or delete its pod")
		case !p.Served && !c.hasPool(p.Name):
			d.add(a.name, p.Name, backends.Warning, "installation", p.Name, "the node has its driver, but the agent does not serve it",
				"install Stowage again with that pool, or run `kubectl stowage uninstall --pool "+p.Name+"`")
		}
		if p.Error != "" {
			d.add(a.name, p.Name, backends.Fault, "driver", p.Name, p.Error, "see the node's dmesg, and the pool's disk and servers")
		}
		for _, f := range p.Findings {
			if !strings.Contains(p.InstallError, f.Problem) {
				d.Findings = append(d.Findings, Finding{a.name, p.Name, f})
			}
		}
	}
}

// Print writes each finding with its remedy.
func (d Diagnosis) Print(w io.Writer) {
	for _, f := range d.Findings {
		place := cmp.Or(f.Node, "cluster")
		if f.Pool != "" {
			place += ", pool " + f.Pool
		}
		commandline.Printf(w, "%s: %s: %s: %s: %s\n", f.Severity, place, f.Check, f.Subject, commandline.OneLine(f.Problem))
		commandline.PrintRemedy(w, f.Finding.Finding, f.Fixable)
	}
	if d.Healthy {
		fmt.Fprintln(w, "No fault was found.")
	}
}

// Err returns an error that counts the faults, or nil if there are none.
func (d Diagnosis) Err() error {
	if faults := slices.DeleteFunc(slices.Clone(d.Findings), func(f Finding) bool { return f.Severity != backends.Fault }); len(faults) > 0 {
		return fmt.Errorf("faults found: %d", len(faults))
	}
	return nil
}
