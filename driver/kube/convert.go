package main

import (
	"errors"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/migrate"
)

func convertCommand() *cli.Command {
	flags := []cli.Flag{
		&cli.StringFlag{Name: "to", Usage: "the `KIND` of PV that the claim is to have: csi or flex"},
		&cli.BoolFlag{Name: "dry-run", Usage: "only check"},
	}
	to := func(c *cli.Context) cluster.FrontEnd { return cluster.FrontEnd(strings.ToLower(c.String("to"))) }
	command := inNamespace("convert", "CLAIM", "Switch a stopped claim between FlexVolume and CSI, copying nothing", flags, func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
		return migrate.Convert(c.Context, in, namespace, claimArgument(c), migrate.ConvertOptions{To: to(c), DryRun: c.Bool("dry-run"), Log: os.Stderr})
	})
	command.Before = func(c *cli.Context) error {
		if to(c) != cluster.CSI && to(c) != cluster.Flex {
			return usageError(c, errors.New("say which way, with --to csi or --to flex"), false)
		}
		return nil
	}
	return command
}
