package cli

import (
	"context"
	"io"
	"slices"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/internal/backup"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/watchdog"
	"stowage/driver/pool"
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
		commandline.Printf(w, "%s: %s: %s: %s\n", f.Severity, f.Check, f.Subject, f.Problem)
		commandline.PrintRemedy(w, f.Finding, f.Fixable)
	}
	if d.Healthy {
		commandline.Printf(w, "Pool %s has no fault on this node.\n", d.Pool)
	}
}

func (p *program) doctor(c *cli.Context) (report, error) {
	d := diagnosis{Findings: []finding{}}
	for _, f := range p.diagnose(c, &d.Pool) {
		d.Findings = append(d.Findings, finding{f, f.Fix != nil})
	}
	if d.Healthy = !slices.ContainsFunc(d.Findings, func(f finding) bool { return f.Severity == backends.Fault }); !d.Healthy {
		p.status = 1
	}
	return d, nil
}

func (p *program) diagnose(c *cli.Context, name *string) []backends.Finding {
	chosen, err := p.installedOrChosen(c)
	if err != nil {
		return backends.Trouble("pool", "pool.yaml", err, "correct the file, or name another with --pool")
	}
	*name = chosen.Name
	findings, err := watchdog.Run(c.Context, chosen.Timeout, "doctor", func(ctx context.Context) ([]backends.Finding, error) {
		return diagnosePool(ctx, c, chosen), nil
	})
	return append(findings, backends.Trouble("disk", chosen.Dir(), err, "see dmesg, and check the pool's disk and servers")...)
}

func diagnosePool(ctx context.Context, c *cli.Context, chosen pool.Pool) (findings []backends.Finding) {
	if dir, err := pluginDir(c.String("plugin-dir")); err != nil {
		findings = backends.Trouble("installation", "the plugin directory", err, "pass --plugin-dir")
	} else {
		findings = install.Examine(ctx, chosen, dir.For(chosen), commandline.Version)
	}
	findings = append(findings, backup.Diagnose(ctx, chosen)...)
	e, err := engine.New(chosen, nil)
	if err != nil {
		return append(findings, backends.Trouble("kernel", "mounting", err, "run it as root, on Linux 5.8 or later")...)
	}
	return append(findings, e.Examine(ctx, c.Bool("fix"))...)
}
