// Package cli is the driver's command line. It passes the protocol's verbs to package flex, and implements the commands
// for operators.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/supervisor"
	"stowage/driver/pool"
	"stowage/install"
)

const (
	poolVariable = "STOWAGE_POOL"

	verbCategory    = "Verbs (each prints one JSON object)"
	commandCategory = "Commands for people (text, or JSON with -o json)"

	description = `Gives pods and people size-limited volumes, with no daemon. As root:

   stowage provision '{"name": "data", "size": "1Gi"}'
   stowage mount /mnt/data '{"name": "data"}'
   stowage expandfs '{"name": "data"}' '' /mnt/data 2Gi 1Gi
   stowage unmount /mnt/data
   stowage delete '{"name": "data"}'

JSON is one object, in single quotes. "stowage backends" lists its options.
The pool is the one named by --pool, or else pool.yaml beside the executable,
or else "local": image files under /var/lib/stowage, or under $STOWAGE_ROOT.`
)

// program is one run of the driver.
type program struct {
	args           []string
	stdout, stderr io.Writer
	status         int

	// agentPools is the agent's directory of pool files, if this process was started in the agent's container.
	agentPools *os.File
}

// Run runs the verb or command in args, and returns the process's exit status.
func Run(ctx context.Context, args []string) (status int) {
	supervisor.DieTogether()
	defer func() { supervisor.Report(status) }()
	p := &program{args: args, stdout: os.Stdout, stderr: os.Stderr}
	var err error
	if p.agentPools, err = enterNode(); err != nil {
		return flex.Refuse(p.stdout, args[1:], err)
	}
	if p.isPlainVerb() {
		return flex.Serve(ctx, args[1], args[2:], p.search(os.Getenv(poolVariable), "").Find)
	}
	app := p.app()
	if err := app.RunContext(ctx, commandline.FlagsFirst(app, args)); err != nil {
		return flex.Refuse(p.stdout, args[1:], fmt.Errorf("%w; see `stowage --help`", err))
	}
	return p.status
}

// isPlainVerb reports whether this is a verb with no flags, as the kubelet's calls are. Those skip the flag parser,
// whose set-up would add 5% to their time.
func (p *program) isPlainVerb() bool {
	return len(p.args) > 1 && p.agentPools == nil && !slices.Contains(p.args, "--help") &&
		slices.ContainsFunc(flex.Verbs(), func(v flex.Verb) bool { return v.Name == p.args[1] })
}

func (p *program) app() *cli.App {
	app := &cli.App{
		Name:        "stowage",
		Usage:       "a Kubernetes FlexVolume driver",
		UsageText:   "stowage [--pool FILE|NAME] VERB|COMMAND [ARGUMENT...]",
		Description: description,
		Version:     commandline.Version,
		Writer:      p.stdout,
		ErrWriter:   p.stderr,
		Flags: []cli.Flag{&cli.StringFlag{
			Name: "pool", EnvVars: []string{poolVariable}, Usage: "a pool's `FILE`, or the name of an installed pool",
		}},
		Commands: append(p.commands(), p.transferCommands()...),
		Action:   p.unknownVerb,
		// By default, the library prints errors and usage itself, and exits.
		OnUsageError:   func(_ *cli.Context, err error, _ bool) error { return err },
		ExitErrHandler: func(*cli.Context, error) {},
	}
	for _, verb := range flex.Verbs() {
		app.Commands = append(app.Commands, &cli.Command{
			Name: verb.Name, ArgsUsage: verb.Args, Category: verbCategory,
			Usage: strings.TrimPrefix(verb.Args+": "+verb.Summary, ": "),
			// Otherwise a volume named "-f" would be taken for a flag, and one named "h" for a request for help.
			SkipFlagParsing: true, HideHelp: true,
			Action: func(c *cli.Context) error {
				if slices.Equal(c.Args().Slice(), []string{"--help"}) {
					_, err := fmt.Fprintf(p.stdout, "%s\n\n   stowage [--pool FILE|NAME] %s %s\n\n%s\n", verb.Summary, verb.Name, verb.Args, description)
					return err
				}
				p.status = flex.Serve(c.Context, verb.Name, c.Args().Slice(), p.findPool(c))
				return nil
			},
		})
	}
	return app
}

func (p *program) unknownVerb(c *cli.Context) error {
	switch {
	case c.Args().Present():
		p.status = flex.Serve(c.Context, c.Args().First(), c.Args().Tail(), p.findPool(c))
		return nil
	case term.IsTerminal(int(os.Stdout.Fd())):
		p.status = 1
		return cli.ShowAppHelp(c)
	}
	return errors.New("the verb is missing")
}

func (p *program) search(choice, givenPluginDir string) pool.Search {
	return pool.Search{
		Choice:     choice,
		Executable: p.args[0],
		Root:       os.Getenv("STOWAGE_ROOT"),
		PluginDir: sync.OnceValues(func() (string, error) {
			dir, err := pluginDir(givenPluginDir)
			return dir.Path, err
		}),
	}
}

func pluginDir(given string) (install.PluginDir, error) {
	if given != "" {
		return install.PluginDir{Path: given, Reason: "--plugin-dir says so"}, nil
	}
	if path := os.Getenv("STOWAGE_PLUGIN_DIR"); path != "" {
		return install.PluginDir{Path: path, Reason: "STOWAGE_PLUGIN_DIR says so"}, nil
	}
	return install.FindPluginDir("/")
}
