package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/managed"
	"stowage/driver/internal/watchdog"
	"stowage/driver/pool"
	"stowage/install"
)

type installation struct {
	Driver    string            `json:"driver"`
	Outcome   install.Outcome   `json:"outcome"`
	PluginDir install.PluginDir `json:"pluginDir"`
	DataDir   string            `json:"dataDir"`
	summary   string
}

func (i installation) Print(w io.Writer) {
	commandline.Printf(w, "The plugin directory is %s: %s.\n%s\n", i.PluginDir.Path, i.PluginDir.Reason, i.summary)
}

func (p *program) install(c *cli.Context) (report, error) {
	return p.inPluginDir(c, func(ctx context.Context, chosen pool.Pool, i *installation) (err error) {
		if node := c.String("node"); node != "" && engine.CheckName(node) != nil {
			return backends.ErrInvalid.Errorf("%s is not the name of a node", backends.Quote(node))
		}
		i.Outcome, err = install.With(ctx, chosen, install.Options{
			Executable: install.OwnBuild(ctx, commandline.Version, chosen.Kind.Name), PluginDir: i.PluginDir.Path,
			Credentials: c.String("credentials"), NewStorage: c.Bool("new-storage"), Restic: c.String("restic"),
		})
		i.summary = fmt.Sprintf("Driver %s is %s, with its data in %s.", i.Driver, i.Outcome, i.DataDir)
		if err != nil {
			return err
		}
		return updateAgentSettings(c, pool.DriverDir(i.PluginDir.Path, chosen.Name))
	})
}

// updateAgentSettings stores the values of --node and --no-new-volumes, and keeps the old value of one that was not
// given.
func updateAgentSettings(c *cli.Context, driverDir string) error {
	was, err := managed.Read(driverDir)
	if host.IsUnreadable(err) {
		return managed.Settings{Node: c.String("node"), NoNewVolumes: c.Bool("no-new-volumes")}.Write(driverDir)
	}
	node, noNewVolumes := cmp.Or(c.String("node"), was.Node), was.NoNewVolumes
	if c.IsSet("no-new-volumes") {
		noNewVolumes = c.Bool("no-new-volumes")
	}
	if err != nil || node == was.Node && noNewVolumes == was.NoNewVolumes {
		return err
	}
	was.Node, was.NoNewVolumes = node, noNewVolumes
	return was.Write(driverDir)
}

func (p *program) uninstall(c *cli.Context) (report, error) {
	return p.inPluginDir(c, func(ctx context.Context, chosen pool.Pool, i *installation) (err error) {
		i.Outcome, err = install.Uninstall(ctx, chosen.Name, i.PluginDir.Path)
		i.summary = fmt.Sprintf("Driver %s is uninstalled. Its data stays in %s.", i.Driver, i.DataDir)
		if i.Outcome == install.Unchanged {
			i.summary = fmt.Sprintf("Driver %s is not installed there.", i.Driver)
		}
		return err
	})
}

func (p *program) inPluginDir(c *cli.Context, run func(context.Context, pool.Pool, *installation) error) (report, error) {
	dir, err := pluginDir(c.String("plugin-dir"))
	if err != nil {
		return nil, err
	}
	if dir.Path, err = filepath.Abs(dir.Path); err != nil {
		return nil, err
	}
	chosen, err := p.installedOrChosen(c)
	if err != nil {
		return nil, err
	}
	return watchdog.Run(c.Context, chosen.Timeout, c.Command.Name, func(ctx context.Context) (report, error) {
		i := installation{Driver: chosen.Driver(), PluginDir: dir.For(chosen), DataDir: chosen.Dir()}
		if err := run(ctx, chosen, &i); err != nil {
			return nil, err
		}
		return i, nil
	})
}

// installedOrChosen finds the command's pool. If that is the built-in pool and it is installed, it returns the
// installed pool.yaml instead, which may have been edited.
func (p *program) installedOrChosen(c *cli.Context) (pool.Pool, error) {
	chosen, err := findWithTimeout(c, p.findPool(c))
	if err != nil || chosen.File != "" {
		return chosen, err
	}
	search := p.search(c.String("pool"), c.String("plugin-dir"))
	search.Choice = chosen.Name
	return findWithTimeout(c, search.Find)
}
