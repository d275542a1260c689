package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/urfave/cli/v2"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"stowage/driver/internal/commandline"
	"stowage/driver/internal/managed"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/report"
	"stowage/driver/kube/internal/status"
)

func statusFlag() cli.Flag {
	return &cli.StringFlag{Name: "status-dir", Value: status.DefaultDir, Usage: "where the agent keeps its status, `DIR`"}
}

func nodeCommand() *cli.Command {
	return &cli.Command{
		Name:  "node",
		Usage: "What the DaemonSet runs: install each pool's driver on this node, then provision with it",
		Flags: append(servingFlags(), statusFlag(),
			&cli.StringSliceFlag{Name: "pool", Usage: "a pool's `FILE`"},
			&cli.StringFlag{Name: "pool-dir", Usage: "a `DIR` with a NAME.yaml for each pool"},
			&cli.StringFlag{Name: "host-root", Value: "/host", Usage: "where the node's root is mounted, `DIR`"},
			&cli.StringFlag{Name: "plugin-dir", Usage: "the kubelet's plugin directory on the node, `DIR` (default: found)"},
			&cli.StringFlag{Name: "kubelet-dir", Usage: "the kubelet's root directory on the node, `DIR`, for CSI (default: found)"},
			&cli.StringFlag{Name: "credentials", Value: "/etc/stowage/credentials", Usage: "a `DIR` with a directory of credentials for each pool"},
		),
		Action: func(c *cli.Context) error {
			if len(c.StringSlice("pool")) == 0 && c.String("pool-dir") == "" {
				return usageError(c, errors.New("--pool or --pool-dir is missing"), false)
			}
			self, err := os.Executable()
			if err = errors.Join(err, hideRootFromDrivers()); err != nil {
				return err
			}
			config := agent.Config{DaemonSet: &agent.DaemonSet{
				PoolFiles: c.StringSlice("pool"), PoolDir: c.String("pool-dir"), Programs: filepath.Dir(self), Credentials: c.String("credentials"),
				Root: c.String("host-root"), PluginDir: c.String("plugin-dir"), KubeletDir: c.String("kubelet-dir"), Status: status.Dir(c.String("status-dir")),
			}}
			// An edge node's pods may have no API server. The agent must still install the drivers, so this error is
			// not fatal.
			config.NoClient = connectAgent(c, &config)
			return serve(c, config)
		},
	}
}

// connectAgent sets both of the configuration's clients, or neither if it fails.
func connectAgent(c *cli.Context, config *agent.Config) error {
	server, namespace, err := clientConfig(c)
	if err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(server)
	if err != nil {
		return err
	}
	if config.Dynamic, err = dynamic.NewForConfig(server); err == nil {
		config.Client, config.Namespace = client, namespace
	}
	return err
}

// hideRootFromDrivers unsets the variable that makes a driver chroot into the node's root. This process starts drivers
// inside that root already, and they must not chroot a second time.
func hideRootFromDrivers() error { return os.Unsetenv(managed.RootVariable) }

// readyCommand is the DaemonSet's probe. It reads the status file instead of using HTTP, since another process on the
// node may have taken the port.
func readyCommand() *cli.Command {
	return &cli.Command{
		Name: "ready", Hidden: true, Flags: []cli.Flag{statusFlag()},
		Action: func(c *cli.Context) error {
			s, err := status.Dir(c.String("status-dir")).Read()
			if err == nil && !s.Ready {
				err = errors.New("the agent is still installing its pools")
			}
			return err
		},
	}
}

// reportCommand is the hidden command that `kubectl stowage` runs in each agent's container to query the node.
func reportCommand() *cli.Command {
	return &cli.Command{
		Name: "report", Hidden: true, ArgsUsage: "TOPIC",
		Flags: []cli.Flag{statusFlag(), &cli.StringFlag{Name: "pool"}, &cli.DurationFlag{Name: "timeout", Value: time.Minute}},
		Action: func(c *cli.Context) error {
			fmt.Fprintln(c.App.Writer) // an early first byte lets the caller tell a slow node from an unreachable one
			if err := hideRootFromDrivers(); err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(c.Context, c.Duration("timeout"))
			defer cancel()
			node, err := report.Gather(ctx, status.Dir(c.String("status-dir")), report.Topic(c.Args().First()), c.String("pool"))
			if err != nil {
				return err
			}
			return commandline.WriteJSON(c.App.Writer, node, "")
		},
	}
}
