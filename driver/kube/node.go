package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/urfave/cli/v2"
	"k8s.io/klog/v2"

	"stowage/driver/kube/provisioner"
	"stowage/driver/pool"
	"stowage/install"
)

func nodeCommand() *cli.Command {
	return &cli.Command{
		Name:  "node",
		Usage: "What the DaemonSet runs: install each pool's driver on this node, then provision with it",
		Flags: append(servingFlags(),
			&cli.StringSliceFlag{Name: "pool", Usage: "a pool's `FILE`"},
			&cli.StringFlag{Name: "host-root", Value: "/host", Usage: "where the node's root is mounted, `DIR`"},
			&cli.StringFlag{Name: "plugin-dir", Usage: "the kubelet's plugin directory on the node, `DIR` (default: found)"},
			&cli.StringFlag{Name: "credentials", Value: "/etc/stowage/credentials", Usage: "a `DIR` with a directory of credentials for each pool"},
		),
		Action: func(c *cli.Context) error {
			if len(c.StringSlice("pool")) == 0 {
				return usageError(c, errors.New("--pool is missing"), false)
			}
			var drivers []*provisioner.Driver
			for _, file := range c.StringSlice("pool") {
				d, err := installDriver(c, file)
				if err != nil {
					return err
				}
				drivers = append(drivers, d)
			}
			return serve(c, pool.Vendor, drivers...)
		},
	}
}

func installDriver(c *cli.Context, file string) (*provisioner.Driver, error) {
	p, err := pool.Load(file)
	if err != nil {
		return nil, err
	}
	program, err := smallestBuildFor(c.Context, p)
	if err != nil {
		return nil, err
	}
	i := installer{
		root: c.String("host-root"), pluginDir: c.String("plugin-dir"),
		inputs: [...]string{program, file, filepath.Join(c.String("credentials"), p.Name)},
	}
	// A driver that is there already refuses calls with the same cause, which then reaches
	// its claims, and housekeeping tries again. The other pools are served meanwhile.
	if err := i.run(c.Context); err != nil && !i.findInstalled(p.Name) {
		return nil, fmt.Errorf("installing pool %q: %w", p.Name, err)
	} else if err != nil {
		klog.ErrorS(err, "The driver is left as it was installed before", "pool", p.Name)
	}
	return &provisioner.Driver{
		Provisioner: pool.Provisioner(p.Name), FlexName: p.Driver(), Root: i.root,
		Executable: filepath.Join(pool.DriverDir(i.pluginDir, p.Name), p.Name),
		Upkeep:     i.run, // which brings in a changed Secret
	}, nil
}

// smallestBuildFor chooses among the drivers that are beside this program.
func smallestBuildFor(ctx context.Context, p pool.Pool) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	lite := filepath.Join(filepath.Dir(self), "stowage-lite")
	build, err := provisioner.Ask[struct{ Backends []string }](provisioner.Command(ctx, "", lite, "version", "-o=json"))
	if slices.Contains(build.Backends, p.Kind.Name) {
		return lite, nil
	}
	return filepath.Join(filepath.Dir(self), "stowage"), err
}

// installer runs the driver's own installer inside the node's root, where it
// finds the kubelet and the pool's data. The container's files cannot be named
// from there, so it gets them as open descriptors.
type installer struct {
	root, pluginDir string

	// inputs become descriptors 3, 4 and 5: the program, the pool and its credentials.
	inputs [3]string
}

// findInstalled reports whether the node has the pool's driver, and notes where.
func (i *installer) findInstalled(name string) bool {
	if i.pluginDir == "" {
		found, _ := install.FindPluginDir(i.root) // run has told of a failure
		i.pluginDir = found.Path
	}
	_, err := os.Stat(filepath.Join(i.root, pool.DriverDir(i.pluginDir, name), name))
	return err == nil
}

func (i *installer) run(ctx context.Context) error {
	cmd := provisioner.Command(ctx, i.root, "/proc/self/fd/3", "--pool=/proc/self/fd/4", "install",
		"--credentials=/proc/self/fd/5", "--plugin-dir="+i.pluginDir, "-o=json")
	for _, input := range i.inputs {
		f, err := os.Open(input)
		if err != nil {
			return err
		}
		defer f.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, f)
	}
	result, err := provisioner.Ask[struct {
		Driver    string
		Outcome   install.Outcome
		PluginDir install.PluginDir
	}](cmd)
	if err != nil {
		return err
	}
	if i.pluginDir == "" || result.Outcome != install.Unchanged {
		klog.Infof("Driver %s is %s in %s: %s", result.Driver, result.Outcome, result.PluginDir.Path, result.PluginDir.Reason)
	}
	i.pluginDir = result.PluginDir.Path
	return nil
}
