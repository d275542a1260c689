package main

import (
	"os"

	"github.com/urfave/cli/v2"

	"stowage/driver/internal/archive"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/protect"
)

func exportCommand() *cli.Command {
	live := &cli.BoolFlag{Name: "live", Usage: "read the volume itself, and not a temporary copy of one instant"}
	const usage = "Write a claim's files as a tar on this machine; - is standard output, and .gz or .zst compresses"
	return inNamespace("export", "CLAIM FILE", usage, []cli.Flag{live}, func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
		if archive.IsStandardOutput(c.Args().Get(1)) {
			c.App.Writer = os.Stderr
		}
		return protect.Export(c.Context, in, namespace, claimArgument(c), c.Args().Get(1), c.Bool(live.Name))
	})
}
