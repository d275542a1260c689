package cluster

import (
	"cmp"
	"fmt"
	"io"
	"slices"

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

// Add appends a finding. node and poolName are empty if it is not about one.
func (d *Diagnosis) Add(node, poolName string, severity backends.Severity, check, subject, problem, remedy string) {
	finding := backends.Finding{Check: check, Subject: subject, Severity: severity, Problem: problem, Remedy: remedy}
	d.Findings = append(d.Findings, Finding{node, poolName, report.Finding{Finding: finding}})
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
