package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/internal/backup"
	"stowage/driver/internal/commandline"
)

func (p *program) backupCommand() *cli.Command {
	group := p.define(command{"backup", "create|ls|restore|prune", "Keep volumes in the pool's restic repository, and get them back", nil, func(*cli.Context) (report, error) {
		return nil, backends.ErrInvalid.Errorf("usage: stowage backup create|ls|restore|prune")
	}})[0]
	refuse := func(*cli.Context) (report, error) {
		return nil, backends.ErrInvalid.Errorf("the lite build has no backups; run the full one, which can use the same pool")
	}
	create, ls, restore, prune := refuse, refuse, refuse, refuse
	if hasBackups {
		create, ls, restore, prune = p.withRepository(createBackup), p.withRepository(listBackups), p.withRepository(restoreBackup), p.withRepository(pruneBackups)
	}
	group.Subcommands = p.define(
		command{"backup create", "NAME", "Back up a volume", []cli.Flag{
			&cli.BoolFlag{Name: "live", Usage: "read the volume itself, and not a temporary copy of one instant"},
			&cli.StringFlag{Name: "claim", Usage: "record this `NAMESPACE/CLAIM` (default: the one that the volume knows of)"},
			&cli.BoolFlag{Name: "scheduled", Usage: "for the agent: make no repository at a local path"},
		}, create},
		command{"backup ls", "", "List the repository's backups, from every pool and node", nil, ls},
		command{"backup restore", "NAME", "Make a new volume from a backup", []cli.Flag{
			&cli.StringFlag{Name: "from", Usage: "the volume that was backed up, by `NAME` (default: the new one's)"},
			&cli.StringFlag{Name: "id", Usage: "which of its backups, by `ID` (default: the newest)"},
			&cli.StringFlag{Name: "size", Usage: "the volume's `SIZE`, such as 10Gi (default: the backup's)"},
			&cli.StringFlag{Name: "fs-type", Usage: "the `FILESYSTEM` of a block volume: ext4 or xfs (default: the backup's)"},
			&cli.StringFlag{Name: "namespace", Usage: "the `NAMESPACE` that is to own it (default: the backup's)"},
			&cli.StringFlag{Name: "claim", Usage: "record the `NAMESPACE/CLAIM` that it is for"},
			&cli.BoolFlag{Name: "many-nodes", Usage: "make one that several nodes can use at once, where the backend can"},
		}, restore},
		command{"backup prune", "", "Remove the pool's backups that backup.keep does not keep", []cli.Flag{
			&cli.BoolFlag{Name: "dry-run", Usage: "only say what it would remove"},
		}, prune},
	)
	return group
}

type backupInvocation struct {
	engine     *engine.Engine
	repository *backup.Repository
	bar        *progressBar
}

func (p *program) withRepository(run func(context.Context, *cli.Context, backupInvocation) (report, error)) func(*cli.Context) (report, error) {
	return p.withNoDeadline(func(ctx context.Context, c *cli.Context, inv invocation) (report, error) {
		// Refuse empty values. An unset variable in a script would otherwise select the default: another volume, or
		// another backup.
		for _, flag := range []string{"from", "id", "namespace", "claim"} {
			if c.IsSet(flag) && c.String(flag) == "" {
				return nil, backends.ErrInvalid.Errorf("--%s is empty; give a value, or leave it out", flag)
			}
		}
		repository, err := backup.Open(ctx, inv.pool)
		if err != nil {
			return nil, err
		}
		var bar progressBar
		defer bar.clear()
		repository.OnLocked = func() {
			if commandline.ShowsProgress() {
				bar.drawn = time.Now()
				fmt.Fprintf(os.Stderr, "\rwaiting for the repository's lock\x1b[K")
			}
		}
		return run(ctx, c, backupInvocation{inv.engine, repository, &bar})
	})
}

func createBackup(ctx context.Context, c *cli.Context, inv backupInvocation) (report, error) {
	read := engine.ReadRequest{Name: c.Args().First(), Live: c.Bool("live"), Progress: inv.bar.show}
	created, err := inv.repository.Create(ctx, inv.engine, backup.Request{IsScheduled: c.Bool("scheduled"), ReadRequest: read, Claim: c.String("claim"), Towards: inv.bar.towards})
	if err != nil {
		return nil, err
	}
	return created, nil
}

func listBackups(ctx context.Context, _ *cli.Context, inv backupInvocation) (report, error) {
	found, err := inv.repository.List(ctx)
	return rowsOf[backup.Table](found, err, func(b backup.Backup) backup.Backup { return b })
}

func restoreBackup(ctx context.Context, c *cli.Context, inv backupInvocation) (report, error) {
	request, err := importRequest(c)
	if request.ManyNodes = c.Bool("many-nodes"); err != nil {
		return nil, err
	}
	if request.Name == "" {
		return nil, engine.CheckName("")
	}
	from, err := inv.repository.Find(ctx, cmp.Or(c.String("from"), request.Name), c.String("id"))
	if err != nil {
		return nil, err
	}
	restored, err := inv.repository.Restore(ctx, inv.engine, from, request, inv.bar.towards)
	if err != nil {
		return nil, err
	}
	return restored, nil
}

func pruneBackups(ctx context.Context, c *cli.Context, inv backupInvocation) (report, error) {
	pruned, err := inv.repository.Prune(ctx, c.Bool("dry-run"))
	if err != nil {
		return nil, err
	}
	return pruned, nil
}
