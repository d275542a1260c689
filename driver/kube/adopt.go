package main

import (
	"errors"

	"github.com/urfave/cli/v2"
	"k8s.io/client-go/kubernetes"

	"stowage/driver/internal/commandline"
	"stowage/driver/kube/adopt"
)

func adoptCommand() *cli.Command {
	return &cli.Command{
		Name: "adopt", ArgsUsage: "[PV...]",
		Usage: "Turn the PVs of in-tree plugins, and of the FlexVolume drivers for CIFS, into Stowage's, over the same storage. It takes nfs and CIFS volumes only by name",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "apply", Usage: "do it, rather than only show the plan"},
			&cli.BoolFlag{Name: "undo", Usage: "restore the saved objects"},
			&cli.StringFlag{Name: "dir", Value: "stowage-adopted", Usage: "save the original objects and the pools in `DIR`"},
			commandline.OutputFlag(),
		},
		Action: reporting(func(c *cli.Context, client kubernetes.Interface) (commandline.Report, error) {
			if c.String("dir") == "" {
				return nil, errors.New("--dir is empty; the original objects must be saved somewhere")
			}
			cluster := adopt.Cluster{Client: client, Dir: c.String("dir")}
			if c.Bool("undo") {
				return cluster.Undo(c.Context, c.Args().Slice())
			}
			return cluster.Adopt(c.Context, c.Args().Slice(), c.Bool("apply"))
		}),
	}
}
