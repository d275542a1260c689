package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/protect"
	"stowage/driver/pool"
)

func snapshotCommand() *cli.Command {
	all := &cli.BoolFlag{Name: "all-namespaces", Aliases: []string{"A"}, Usage: "those of every namespace"}
	return &cli.Command{
		Name: "snapshot", Usage: "Take, list and remove snapshots of claims, and go back to one",
		Subcommands: []*cli.Command{
			inNamespace("create", "CLAIM NAME", "Take a snapshot of a claim", nil, func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
				return protect.TakeSnapshot(c.Context, in, namespace, claimArgument(c), c.Args().Get(1))
			}),
			inNamespace("ls", "", "List a namespace's snapshots", []cli.Flag{all}, func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
				if c.Bool(all.Name) {
					namespace = ""
				}
				return protect.Snapshots(c.Context, in, namespace)
			}),
			inNamespace("rm", "NAME", "Remove a snapshot", nil, func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
				return protect.RemoveSnapshot(c.Context, in, namespace, c.Args().First())
			}),
			inNamespace("rollback", "NAME", "Put a snapshot's unmounted claim back to that state, and keep what it held as a snapshot", nil,
				func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
					return protect.RollBack(c.Context, in, namespace, c.Args().First())
				}),
		},
	}
}

func restoreCommand() *cli.Command {
	flags := []cli.Flag{
		&cli.StringFlag{Name: "snapshot", Usage: "the snapshot's `NAME`, or NAMESPACE/NAME for another namespace's"},
		&cli.StringFlag{Name: "backup", Usage: "the `CLAIM` that was backed up, or NAMESPACE/CLAIM for another namespace's"},
		&cli.StringFlag{Name: "id", Usage: "with --backup: which of its backups, by `ID` (default: the newest)"},
		&cli.StringFlag{Name: "size", Usage: "with --backup: the new claim's `SIZE` (default: the backup's)"},
		&cli.StringFlag{Name: "class", Usage: "the new claim's `CLASS` (default: that of the old claim's PV, or else the pool's own)"},
	}
	command := inNamespace("restore", "CLAIM", "Make a new bound claim from a snapshot or a backup", flags, func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
		if c.String("backup") != "" {
			return restoreBackup(c, in, namespace)
		}
		return protect.RestoreSnapshot(c.Context, in, namespace, claimArgument(c), c.String("class"), c.String("snapshot"))
	})
	command.Before = func(c *cli.Context) error {
		switch {
		case (c.String("snapshot") == "") == (c.String("backup") == ""):
			return usageError(c, errors.New("say what to restore with either --snapshot or --backup"), false)
		case c.String("backup") == "" && (c.IsSet("id") || c.IsSet("size")):
			return usageError(c, errors.New("--id and --size go with --backup"), false)
		case c.IsSet("id") && c.String("id") == "": // probably a script's unset variable
			return usageError(c, errors.New("--id is empty; leave it out for the newest backup"), false)
		}
		return nil
	}
	return command
}

func claimArgument(c *cli.Context) string { return claimName(c.Args().First()) }

// claimName strips the resource prefix that `kubectl get -o name` prints.
func claimName(text string) string {
	return strings.TrimPrefix(strings.TrimPrefix(text, "pvc/"), "persistentvolumeclaim/")
}

// inNamespace defines a command that acts in one namespace, chosen as kubectl chooses it.
func inNamespace(name, args, usage string, own []cli.Flag, run func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error)) *cli.Command {
	return &cli.Command{
		Name: name, ArgsUsage: args, Usage: usage,
		Flags: append(own,
			&cli.StringFlag{Name: "namespace", Aliases: []string{"n"}, Usage: "the namespace, by `NAME` (default: the configuration's)"},
			&cli.StringFlag{Name: "node", Usage: "look only on this node, by `NAME`"},
			&cli.StringFlag{Name: "pool", Usage: "look only in this pool, by `NAME`"},
			&cli.DurationFlag{Name: "timeout", Value: 30 * time.Second, Usage: "how long a node may take to say what it has; it does not bound a copy"},
			commandline.OutputFlag()),
		Action: func(c *cli.Context) error {
			if c.NArg() != len(strings.Fields(args)) {
				return usageError(c, fmt.Errorf("it takes %s", args), false)
			}
			// Refuse an empty value, such as a script's unset variable, which would otherwise mean the default
			// namespace.
			if c.IsSet("namespace") && !pool.IsDNSLabel(c.String("namespace")) {
				return fmt.Errorf("-n takes a namespace, and %s is not one", backends.Quote(c.String("namespace")))
			}
			_, configured, err := clientConfig(c)
			if err != nil {
				return err
			}
			return withCluster(func(c *cli.Context, in *cluster.Cluster) (commandline.Report, error) {
				return run(c, in, cmp.Or(c.String("namespace"), configured))
			})(c)
		},
	}
}
