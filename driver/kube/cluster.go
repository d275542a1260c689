package main

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/urfave/cli/v2"
	"k8s.io/client-go/kubernetes"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/doctor"
	"stowage/driver/kube/internal/uninstall"
	"stowage/driver/pool"
)

func clusterCommands() []*cli.Command {
	where := []cli.Flag{
		&cli.StringFlag{Name: "node", Usage: "only this node, by `NAME`"},
		&cli.StringFlag{Name: "pool", Usage: "only this pool, by `NAME`"},
	}
	flags := func(own ...cli.Flag) []cli.Flag {
		timeout := &cli.DurationFlag{Name: "timeout", Value: 30 * time.Second, Usage: "how long a node's drivers may take"}
		return append(append(own, where...), timeout, commandline.OutputFlag())
	}
	return []*cli.Command{
		{
			Name: "df", Usage: "Show each pool on each node: its space, its volumes and its health", Flags: flags(),
			Action: withCluster(func(c *cli.Context, in *cluster.Cluster) (commandline.Report, error) { return in.Space(c.Context) }),
		},
		{
			Name: "ls", Usage: "List every node's volumes, with inline volumes, snapshots and orphans", Flags: flags(namespaceFlags()...),
			Action: withCluster(func(c *cli.Context, in *cluster.Cluster) (commandline.Report, error) {
				return in.List(c.Context, namespaceFilter(c))
			}),
		},
		{
			Name: "doctor", Usage: "Check every node and the cluster's objects, and say how to repair what is wrong",
			Flags: flags(&cli.BoolFlag{Name: "fix", Usage: "make the repairs that are safe; none removes data"}),
			Action: withCluster(func(c *cli.Context, in *cluster.Cluster) (commandline.Report, error) {
				return doctor.Run(c.Context, in, c.Bool("fix"))
			}),
		},
		{
			Name: "uninstall", Usage: "Remove Stowage, or one pool, from the cluster and its nodes; never removes data",
			Flags: flags(
				&cli.BoolFlag{Name: "dry-run", Usage: "only say what it would do"},
				&cli.BoolFlag{Name: "force", Usage: "leave behind the drivers that cannot be removed, as on a node that does not answer"}),
			Action: withCluster(func(c *cli.Context, in *cluster.Cluster) (commandline.Report, error) {
				return uninstall.Run(c.Context, in, c.Bool("force"), c.Bool("dry-run"))
			}),
		},
		{
			Name: "exec", ArgsUsage: "-- COMMAND [ARGUMENT...]", Usage: "Run one of the driver's commands on a node, such as `rm NAME`", Flags: where,
			Action: func(c *cli.Context) error {
				if !c.Args().Present() {
					return usageError(c, errors.New("the driver's command is missing"), false)
				}
				in, err := findCluster(c)
				if err != nil {
					return err
				}
				return in.Exec(c.Context, c.Args().Slice(), c.App.Writer, os.Stderr)
			},
		},
	}
}

func namespaceFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "namespace", Aliases: []string{"n"}, Usage: "only the volumes of this namespace, by `NAME`"},
		&cli.BoolFlag{Name: "all-namespaces", Aliases: []string{"A"}, Usage: "those of every namespace, which is the default"},
	}
}

func namespaceFilter(c *cli.Context) string {
	if c.Bool("all-namespaces") {
		return ""
	}
	return c.String("namespace")
}

func withCluster(run func(*cli.Context, *cluster.Cluster) (commandline.Report, error)) cli.ActionFunc {
	return func(c *cli.Context) error {
		if err := commandline.CheckOutput(c); err != nil {
			return err
		}
		if c.Duration("timeout") < time.Second {
			return errors.New("--timeout must be a second or more, with its unit, such as 90s")
		}
		in, err := findCluster(c)
		// doctor and uninstall also work without agents, on what an installation has left behind.
		if canGoOn := c.Command.Name == "doctor" || c.Command.Name == "uninstall"; err != nil && (!canGoOn || !errors.Is(err, cluster.ErrNoAgents)) {
			return err
		}
		report, err := run(c, in)
		if err != nil {
			return err
		}
		return printReport(c, report)
	}
}

func findCluster(c *cli.Context) (*cluster.Cluster, error) {
	// Refuse an empty value, such as a script's unset variable. It would otherwise make uninstall remove everything.
	for _, flag := range []string{"node", "pool"} {
		if c.IsSet(flag) && c.String(flag) == "" {
			return nil, fmt.Errorf("--%s is empty; give a name, or leave it out", flag)
		}
	}
	if name := c.String("pool"); name != "" && !pool.IsDNSLabel(name) {
		return nil, fmt.Errorf("--pool takes a pool's name, such as local, and not %s", backends.Quote(name))
	}
	config, _, err := clientConfig(c)
	if err != nil {
		return nil, err
	}
	in := &cluster.Cluster{Config: config, Node: c.String("node"), Pool: c.String("pool"), Timeout: c.Duration("timeout")}
	if in.Client, err = kubernetes.NewForConfig(config); err != nil {
		return nil, err
	}
	return in, in.Find(c.Context)
}
