package main

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"k8s.io/client-go/kubernetes"

	"stowage/driver/internal/commandline"
	"stowage/driver/kube/volumes"
)

func volumesCommand() *cli.Command {
	output := []cli.Flag{commandline.OutputFlag()}
	return &cli.Command{
		Name: "volumes", Usage: "List, describe and destroy the cluster's flex volumes",
		Subcommands: []*cli.Command{
			{
				Name: "list", Aliases: []string{"ls"}, Usage: "List the volumes", Flags: append(namespaceFlags(), output...),
				Action: withVolumes(func(c *cli.Context, v volumes.Cluster) (commandline.Report, error) {
					list, err := v.List(c.Context)
					return slices.DeleteFunc(list, func(v volumes.Volume) bool {
						return namespaceFilter(c) != "" && !strings.HasPrefix(v.Claim, namespaceFilter(c)+"/")
					}), err
				}),
			},
			{
				Name: "describe", ArgsUsage: "NAME...", Usage: "Show volumes by the names of their PVs", Flags: output,
				Action: withVolumes(func(c *cli.Context, v volumes.Cluster) (commandline.Report, error) {
					return v.Describe(c.Context, c.Args().Slice()), nil
				}),
			},
			{
				Name: "destroy", ArgsUsage: "NAME...", Usage: "Remove volumes that no claim holds, with their data, even if they are retained",
				Flags: append([]cli.Flag{
					&cli.DurationFlag{Name: "timeout", Value: 2 * time.Minute, Usage: "how long to wait for the provisioner"},
					&cli.BoolFlag{Name: "force", Usage: "remove the PV of a volume whose node has left the cluster, or has no agent; its data stays"},
				}, output...),
				Action: withVolumes(func(c *cli.Context, v volumes.Cluster) (commandline.Report, error) {
					ctx, cancel := context.WithTimeout(c.Context, c.Duration("timeout"))
					defer cancel()
					return v.Destroy(ctx, c.Args().Slice(), c.Bool("force")), nil
				}),
			},
		},
	}
}

func withVolumes(run func(*cli.Context, volumes.Cluster) (commandline.Report, error)) cli.ActionFunc {
	return func(c *cli.Context) error {
		if c.Command.ArgsUsage != "" && !c.Args().Present() {
			return usageError(c, errors.New("name at least one volume"), false)
		}
		return reporting(func(c *cli.Context, client kubernetes.Interface) (commandline.Report, error) {
			return run(c, volumes.Cluster{Client: client})
		})(c)
	}
}
