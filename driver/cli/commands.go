package cli

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/watchdog"
	"stowage/driver/pool"
)

type report = commandline.Report

// command is a command for operators, as opposed to a verb of the protocol. Its run may return both a report and an
// error, if it did part of its work.
type command struct {
	name, args, summary string
	flags               []cli.Flag
	run                 func(*cli.Context) (report, error)
}

func (p *program) commands() []*cli.Command {
	dirFlag := &cli.StringFlag{Name: "plugin-dir", Usage: "the kubelet's plugin directory, `DIR` (default: $STOWAGE_PLUGIN_DIR, or else found)"}
	credentialsFlag := &cli.StringFlag{Name: "credentials", Usage: "copy the files in `DIR` to the pool's credentials directory"}
	newStorageFlag := &cli.BoolFlag{Name: "new-storage", Usage: "accept that the pool's disk is empty or has been replaced, and its old volumes are gone"}
	nodeFlag := &cli.StringFlag{Name: "node", Usage: "for the agent: this node's `NAME` in the cluster, which advice in messages then uses"}
	noNewVolumesFlag := &cli.BoolFlag{Name: "no-new-volumes", Usage: "for the agent: serve the volumes that are here, and make no more; =false undoes it"}
	resticFlag := &cli.StringFlag{Name: "restic", Usage: "copy the program `FILE` beside the driver, for backups to use in place of the node's restic"}
	singlePodFlag := &cli.BoolFlag{Name: "single-pod", Usage: "let only one pod at a time mount it, as ReadWriteOncePod asks"}
	quickFlag := &cli.BoolFlag{Name: "quick", Usage: "do not measure how much is in use, which for some backends means reading every directory"}
	reuseFlag := &cli.BoolFlag{Name: "reuse", Usage: "succeed, and take none, if the volume has a snapshot with that name already"}
	fixFlag := &cli.BoolFlag{Name: "fix", Usage: "make the repairs that are safe; none removes data"}
	table := []command{
		{"install", "", "Install or upgrade the pool's driver for the kubelet", []cli.Flag{dirFlag, credentialsFlag, newStorageFlag, nodeFlag, noNewVolumesFlag, resticFlag}, p.install},
		{"uninstall", "", "Remove the pool's driver, and keep its data", []cli.Flag{dirFlag}, p.uninstall},
		{"ls", "", "List the pool's volumes", []cli.Flag{quickFlag}, p.withEngine(list)},
		{"describe", "NAME", "Show a volume's size, use, owner and mounts", []cli.Flag{quickFlag}, p.withEngine(describe)},
		{"stats", "DIR", "Measure and check the mount at DIR", nil, p.withEngine(showStats)},
		{"rm", "NAME", "Remove a volume and its data", nil, p.withEngine(remove)},
		{"grant", "NAME NAMESPACE", "Hand a volume with a plain name to a namespace", nil, p.withEngine(grant)},
		{"bind", "NAME NAMESPACE/CLAIM", "Record which claim has a volume; the agent does so by itself", []cli.Flag{singlePodFlag}, p.withEngine(bind)},
		{"takeover", "NAME", "Fence the dead node that holds a shared volume, and free the volume", nil, p.withEngine(takeOver)},
		{"gc", "", "Release what killed calls and vanished mounts have left", nil, p.withEngine(collectGarbage)},
		{"shutdown", "", "Stop the pool's pods and release its volumes; only for systemd, as the node shuts down", nil, p.withEngine(shutDown)},
		{"doctor", "", "Check the pool on this node, and say how to repair what is wrong", []cli.Flag{dirFlag, fixFlag}, p.doctor},
		{"df", "", "Show the pool, and the space that it can give", nil, p.withEngine(describePool)},
		{"backends", "", "List the backends and their options", nil, listBackends},
		{"completion", "SHELL", "Print the completion script for bash or zsh", nil, p.completion},
		{"version", "", "Show the version", nil, showVersion},
	}
	snapshot := p.define(command{"snapshot", "create|ls|rm|rollback", "Take, list and remove snapshots, and go back to one", nil, func(*cli.Context) (report, error) {
		return nil, backends.ErrInvalid.Errorf("usage: stowage snapshot create|ls|rm|rollback")
	}})[0]
	snapshot.Subcommands = p.define(
		command{"snapshot create", "VOLUME NAME", "Take a snapshot; provision restores it with the option fromSnapshot", []cli.Flag{reuseFlag}, p.withEngine(takeSnapshot)},
		command{"snapshot ls", "", "List the pool's snapshots", nil, p.withEngine(listSnapshots)},
		command{"snapshot rm", "NAME", "Remove a snapshot", nil, p.withEngine(removeSnapshot)},
		command{"snapshot rollback", "SNAPSHOT", "Put a snapshot's unmounted volume back to that state, and keep what it held as a snapshot", nil, p.rollBack},
	)
	return append(p.define(append(table, p.archiveCommands()...)...), snapshot, p.backupCommand())
}

func (p *program) define(table ...command) []*cli.Command {
	commands := make([]*cli.Command, len(table))
	for i, cmd := range table {
		commands[i] = &cli.Command{
			Name: cmd.name[strings.LastIndex(cmd.name, " ")+1:], ArgsUsage: cmd.args, Category: commandCategory, HideHelpCommand: true,
			Usage:     strings.TrimPrefix(cmd.args+": "+cmd.summary, ": "),
			UsageText: strings.TrimSpace("stowage [--pool FILE|NAME] " + cmd.name + " [OPTION...] " + cmd.args),
			Flags:     append([]cli.Flag{commandline.OutputFlag()}, cmd.flags...),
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
	if err := commandline.CheckOutput(c); err != nil {
		return nil, backends.ErrInvalid.Errorf("%w", err)
	}
	if c.NArg() != len(strings.Fields(cmd.args)) {
		return nil, backends.ErrInvalid.Errorf("usage: stowage %s", strings.TrimSpace(cmd.name+" "+cmd.args))
	}
	return cmd.run(c)
}

// finish prints a command's outcome, and sets the exit status. With -o json, standard output is always one JSON value:
// the report or, if there is none, the failure.
func (p *program) finish(c *cli.Context, result report, err error) error {
	if err != nil {
		p.status = 1
		if result == nil && commandline.WantsJSON(c) {
			return commandline.Write(c, message(flex.FailureOf(err)))
		}
		defer fmt.Fprintln(p.stderr, "stowage:", commandline.OneLine(flex.FailureOf(err).Message))
	}
	if result == nil {
		return nil
	}
	return commandline.Write(c, result)
}

// invocation holds a command's arguments, its pool, and that pool's engine.
type invocation struct {
	args                    cli.Args
	quick, singlePod, reuse bool
	pool                    pool.Pool
	engine                  *engine.Engine
}

// withEngine adapts run into a command that finds the pool, makes its engine, and ends by the pool's timeout.
func (p *program) withEngine(run func(context.Context, invocation) (report, error)) func(*cli.Context) (report, error) {
	return func(c *cli.Context) (_ report, err error) {
		inv := invocation{args: c.Args(), quick: c.Bool("quick"), singlePod: c.Bool("single-pod"), reuse: c.Bool("reuse")}
		if inv.pool, err = findWithTimeout(c, p.findPool(c)); err != nil {
			return nil, err
		}
		if inv.engine, err = engine.New(inv.pool, nil); err != nil {
			return nil, err
		}
		return watchdog.Run(c.Context, inv.pool.Timeout, c.Command.Name, func(ctx context.Context) (report, error) { return run(ctx, inv) })
	}
}

// findWithTimeout runs find under the default timeout, because the pool's own is not known until it has been read.
func findWithTimeout(c *cli.Context, find func() (pool.Pool, error)) (pool.Pool, error) {
	return watchdog.Run(c.Context, pool.DefaultTimeout, "reading the pool", func(context.Context) (pool.Pool, error) { return find() })
}

// message reports an outcome that has nothing else to show.
type message flex.Reply

func (m message) Print(w io.Writer) { commandline.Printf(w, "%s\n", m.Message) }
