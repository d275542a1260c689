package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/protect"
)

func backupCommand() *cli.Command {
	all := &cli.BoolFlag{Name: "all-namespaces", Aliases: []string{"A"}, Usage: "those of every namespace, and of none"}
	live := &cli.BoolFlag{Name: "live", Usage: "read the volume itself, and not a temporary copy of one instant"}
	return &cli.Command{
		Name: "backup", Usage: "Back up a claim to its pool's restic repository, and list backups",
		Subcommands: []*cli.Command{
			inNamespace("create", "CLAIM", "Back up a claim", []cli.Flag{live}, func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
				return protect.BackUp(c.Context, in, namespace, claimArgument(c), c.Bool(live.Name))
			}),
			inNamespace("ls", "", "List a namespace's backups", []cli.Flag{all}, func(c *cli.Context, in *cluster.Cluster, namespace string) (commandline.Report, error) {
				if c.Bool(all.Name) {
					namespace = ""
				}
				return protect.Backups(c.Context, in, namespace)
			}),
		},
	}
}

func restoreBackup(c *cli.Context, in *cluster.Cluster, namespace string) (_ commandline.Report, err error) {
	r := protect.BackupRestore{Namespace: namespace, Claim: claimArgument(c), Of: claimName(c.String("backup")), ID: c.String("id"), Class: c.String("class")}
	if c.IsSet("size") {
		if r.Size, err = backends.ParseTypedSize(c.String("size")); err != nil {
			return nil, fmt.Errorf("--size: %w", err)
		}
	}
	return protect.RestoreBackup(c.Context, in, r)
}
