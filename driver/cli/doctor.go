package cli

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/internal/commandline"
	"stowage/install"
)

type diagnosis struct {
	Pool     string    `json:"pool,omitempty"`
	Healthy  bool      `json:"healthy"`
	Findings []finding `json:"findings"`
}

type finding struct {
	backends.Finding
	Fixable bool `json:"fixable"`
}

func (d diagnosis) Print(w io.Writer) {
	for _, f := range d.Findings {
		fmt.Fprintf(w, "%s: %s: %s: %s\n", f.Severity, f.Check, f.Subject, f.Problem)
		switch {
		case f.Severity == backends.Fixed:
		case f.Fixable:
			fmt.Fprintf(w, "  To mend it, %s, or use --fix.\n", f.Remedy)
		default:
			fmt.Fprintf(w, "  To mend it, %s.\n", f.Remedy)
		}
	}
	if d.Healthy {
		fmt.Fprintf(w, "Pool %s has no fault on this node.\n", d.Pool)
	}
}

func (p *program) doctor(c *cli.Context) (report, error) {
	d := diagnosis{Findings: []finding{}}
	for _, f := range p.examine(c, &d.Pool) {
		d.Findings = append(d.Findings, finding{f, f.Fix != nil})
	}
	if d.Healthy = !slices.ContainsFunc(d.Findings, func(f finding) bool { return f.Severity == backends.Fault }); !d.Healthy {
		p.status = 1
	}
	return d, nil
}

func (p *program) examine(c *cli.Context, name *string) (findings []backends.Finding) {
	chosen, err := p.installedOrChosen(c)
	if err != nil {
		return backends.Trouble("pool", "pool.yaml", err, "correct the file, or name another with --pool")
	}
	*name = chosen.Name
	ctx, cancel := context.WithTimeout(c.Context, chosen.Timeout)
	defer cancel()
	if dir, err := pluginDir(c); err != nil {
		findings = backends.Trouble("installation", "the plugin directory", err, "pass --plugin-dir")
	} else {
		findings = install.Examine(ctx, chosen, dir, commandline.Version)
	}
	e, err := engine.New(chosen, nil)
	if err != nil {
		return append(findings, backends.Trouble("kernel", "mounting", err, "run it as root, on Linux 5.8 or later")...)
	}
	return append(findings, e.Examine(ctx, c.Bool("fix"))...)
}
