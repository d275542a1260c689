package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/migrate"
	"stowage/driver/pool"
)

func moveFlags(own ...cli.Flag) []cli.Flag {
	return append(own,
		&cli.BoolFlag{Name: "stop", Usage: "scale the workload down for the last changes, and back up, rather than wait for it to be stopped"},
		&cli.BoolFlag{Name: "relay", Usage: "send the data through the API server and this machine, rather than from node to node"},
		&cli.BoolFlag{Name: "dry-run", Usage: "only check, and print the plan"},
		&cli.DurationFlag{Name: "timeout", Value: 30 * time.Second, Usage: "how long a node may take to say what it has; it does not bound a copy"},
		commandline.OutputFlag())
}

func moveCommand() *cli.Command {
	return &cli.Command{
		Name: "move", ArgsUsage: "CLAIM...", Usage: "Move a claim's data to another node or class, or in from a local-path, hostPath or local PV",
		Flags: moveFlags(
			&cli.StringFlag{Name: "to-node", Usage: "the `NODE` to move to (default: the one that has the data, if it can)"},
			&cli.StringFlag{Name: "to-class", Usage: "the `CLASS` to move to (default: the claim's)"},
			&cli.StringFlag{Name: "from-node", Usage: "the `NODE` that has the directory of a hostPath PV, if neither that nor a pod shows it"},
			&cli.StringFlag{Name: "size", Usage: "the new volume's `SIZE`, which the claim then asks for (default: the present one)"},
			&cli.StringFlag{Name: "namespace", Aliases: []string{"n"}, Usage: "the namespace, by `NAME` (default: the configuration's)"}),
		Action: func(c *cli.Context) error {
			o, err := moveOptions(c)
			switch {
			case err != nil:
				return err
			case !c.Args().Present():
				return usageError(c, errors.New("it takes CLAIM"), false)
			case o.ToNode == "" && o.ToClass == "":
				return usageError(c, errors.New("say where to, with --to-node or --to-class"), false)
			case c.IsSet("namespace") && !pool.IsDNSLabel(c.String("namespace")):
				return fmt.Errorf("-n takes a namespace, and %s is not one", backends.Quote(c.String("namespace")))
			}
			_, configured, err := clientConfig(c)
			if err != nil {
				return err
			}
			namespace := cmp.Or(c.String("namespace"), configured)
			o.Command += " -n " + namespace
			var claims []string
			for _, claim := range c.Args().Slice() {
				claims = append(claims, claimName(claim))
			}
			return withCluster(func(c *cli.Context, in *cluster.Cluster) (commandline.Report, error) {
				return migrate.Move(c.Context, in, namespace, claims, o)
			})(c)
		},
	}
}

func evacuateCommand() *cli.Command {
	return &cli.Command{
		Name: "evacuate", ArgsUsage: "NODE", Usage: "Move every claim off a node, to where there is room", Flags: moveFlags(),
		Action: func(c *cli.Context) error {
			if c.NArg() != 1 {
				return usageError(c, errors.New("it takes NODE"), false)
			}
			o, err := moveOptions(c)
			if err != nil {
				return err
			}
			return withCluster(func(c *cli.Context, in *cluster.Cluster) (commandline.Report, error) {
				return migrate.Evacuate(c.Context, in, strings.TrimPrefix(c.Args().First(), "node/"), o)
			})(c)
		},
	}
}

func moveOptions(c *cli.Context) (o migrate.MoveOptions, err error) {
	o = migrate.MoveOptions{
		ToNode: strings.TrimPrefix(c.String("to-node"), "node/"), ToClass: c.String("to-class"), FromNode: strings.TrimPrefix(c.String("from-node"), "node/"),
		Stop: c.Bool("stop"), Relay: c.Bool("relay"), DryRun: c.Bool("dry-run"), Log: os.Stderr,
		Command: "kubectl stowage " + c.Command.Name + " " + strings.Join(c.Args().Slice(), " "),
	}
	for _, flag := range []string{"to-node", "to-class", "from-node", "size"} {
		if c.IsSet(flag) && c.String(flag) == "" {
			return o, fmt.Errorf("--%s is empty; give a value, or leave it out", flag)
		} else if c.IsSet(flag) {
			o.Command += " --" + flag + " " + c.String(flag)
		}
	}
	for _, flag := range []string{"stop", "relay"} {
		if c.Bool(flag) {
			o.Command += " --" + flag
		}
	}
	if c.IsSet("size") {
		if o.Size, err = backends.ParseTypedSize(c.String("size")); err != nil {
			return o, fmt.Errorf("--size: %w", err)
		}
	}
	if term.IsTerminal(int(os.Stderr.Fd())) {
		o.Progress = os.Stderr
	}
	return o, nil
}
