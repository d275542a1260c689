package main

import (
	"github.com/urfave/cli/v2"

	"stowage/driver/pool"
	"stowage/install/manifests"
)

func manifestsCommand() *cli.Command {
	return &cli.Command{
		Name:  "manifests",
		Usage: "Print the objects that install Stowage in a cluster, for `kubectl apply -f -`",
		Flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "pool", Usage: "a pool's `FILE`; repeat it for each pool (default: the built-in pool)"},
			&cli.StringFlag{Name: "image", Value: manifests.DefaultImage, Usage: "the container image, `REF`"},
			&cli.StringFlag{Name: "plugin-dir", Usage: "the kubelets' plugin directory, `DIR` (default: found on each node)"},
		},
		Action: func(c *cli.Context) error {
			config := manifests.Config{Image: c.String("image"), PluginDir: c.String("plugin-dir")}
			for _, file := range c.StringSlice("pool") {
				p, err := pool.Load(file)
				if err != nil {
					return err
				}
				config.Pools = append(config.Pools, p)
			}
			if len(config.Pools) == 0 {
				builtIn, err := pool.Search{}.Find()
				if err != nil {
					return err
				}
				config.Pools = []pool.Pool{builtIn}
			}
			return manifests.Write(c.App.Writer, config)
		},
	}
}
