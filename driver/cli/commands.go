package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/flex"
	"stowage/driver/pool"
)

// report is what a command found or did. Its JSON form is its value.
type report interface {
	// print writes the form for people. Tabs separate columns.
	print(w io.Writer)
}

// command is a command for people. It may return both a report and an error,
// for a job that it did in part.
type command struct {
	name, args, summary string
	flags               []cli.Flag
	run                 func(*cli.Context) (report, error)
}

func (p *program) commands() []*cli.Command {
	dirFlag := []cli.Flag{&cli.StringFlag{Name: "plugin-dir", Usage: "the kubelet's plugin directory, `DIR` (default: $STOWAGE_PLUGIN_DIR, or else found)"}}
	table := []command{
		{"install", "", "Install or upgrade the pool's driver for the kubelet", dirFlag, p.install},
		{"uninstall", "", "Remove the pool's driver, and keep its data", dirFlag, p.uninstall},
		{"ls", "", "List the pool's volumes", nil, p.withEngine(list)},
		{"describe", "NAME", "Show a volume's size, use, owner and mounts", nil, p.withEngine(describe)},
		{"rm", "NAME", "Remove a volume and its data", nil, p.withEngine(remove)},
		{"grant", "NAME NAMESPACE", "Hand a volume with a plain name to a namespace", nil, p.withEngine(grant)},
		{"gc", "", "Release what killed calls and vanished mounts have left", nil, p.withEngine(collect)},
		{"df", "", "Show the pool, and the space that it can give", nil, p.withEngine(describePool)},
		{"backends", "", "List the backends and their options", nil, listBackends},
		{"version", "", "Show the version", nil, showVersion},
	}
	commands := make([]*cli.Command, len(table))
	for i, cmd := range table {
		commands[i] = &cli.Command{
			Name: cmd.name, ArgsUsage: cmd.args, Category: commandCategory, HideHelpCommand: true,
			Usage:     strings.TrimPrefix(cmd.args+": "+cmd.summary, ": "),
			UsageText: strings.TrimSpace("stowage [--pool FILE|NAME] " + cmd.name + " [OPTION...] " + cmd.args),
			Flags:     append([]cli.Flag{&cli.StringFlag{Name: "output", Aliases: []string{"o"}, Value: "text", Usage: "the `FORMAT`: text or json"}}, cmd.flags...),
			Action: func(c *cli.Context) error {
				result, err := cmd.checkAndRun(c)
				return p.finish(c, result, err)
			},
			OnUsageError: func(c *cli.Context, err error, _ bool) error {
				return p.finish(c, nil, backends.ErrInvalid.Errorf("%w; see `stowage %s --help`", err, cmd.name))
			},
		}
	}
	return commands
}

func (cmd command) checkAndRun(c *cli.Context) (report, error) {
	if format := c.String("output"); format != "text" && format != "json" {
		return nil, backends.ErrInvalid.Errorf("-o takes text or json, not %s", backends.Quote(format))
	}
	if c.NArg() != len(strings.Fields(cmd.args)) {
		return nil, backends.ErrInvalid.Errorf("usage: stowage %s", strings.TrimSpace(cmd.name+" "+cmd.args))
	}
	return cmd.run(c)
}

// finish prints the outcome. With -o json, standard output is always one JSON
// value: the report, or else the Failure.
func (p *program) finish(c *cli.Context, result report, err error) error {
	asJSON := c.String("output") == "json"
	encoder := json.NewEncoder(p.stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	if err != nil {
		p.status = 1
		if result == nil && asJSON {
			return encoder.Encode(flex.FailureOf(err))
		}
		defer fmt.Fprintln(p.stderr, "stowage:", flex.FailureOf(err).Message)
	}
	if result == nil {
		return nil
	}
	if asJSON {
		return encoder.Encode(result)
	}
	columns := tabwriter.NewWriter(p.stdout, 0, 0, 2, ' ', 0)
	result.print(columns)
	return columns.Flush()
}

// target is a command's arguments, with its pool and that pool's engine.
type target struct {
	args   cli.Args
	pool   pool.Pool
	engine *engine.Engine
}

func (p *program) withEngine(run func(context.Context, target) (report, error)) func(*cli.Context) (report, error) {
	return func(c *cli.Context) (_ report, err error) {
		t := target{args: c.Args()}
		if t.pool, err = p.search(c).Find(); err != nil {
			return nil, err
		}
		if t.engine, err = engine.New(t.pool, nil); err != nil {
			return nil, err
		}
		ctx, cancel := context.WithTimeout(c.Context, t.pool.Timeout)
		defer cancel()
		return run(ctx, t)
	}
}

// done reports a change that has nothing else to show.
type done struct {
	Status  flex.Status `json:"status"`
	Message string      `json:"message"`
}

func (d done) print(w io.Writer) { fmt.Fprintln(w, d.Message) }
