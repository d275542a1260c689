package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"

	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/csi"
)

func csiCommand() *cli.Command {
	return &cli.Command{
		Name:  "csi",
		Usage: "Serve one pool's CSI services on a socket, with no API server",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "endpoint", Usage: "listen at `unix://PATH`"},
			&cli.StringFlag{Name: "node", EnvVars: []string{"NODE_NAME"}, Usage: "this node's `NAME` in the cluster"},
			&cli.StringFlag{Name: "driver", Value: "stowage", Usage: "the driver's `PROGRAM`"},
			&cli.StringFlag{Name: "pool", Usage: "the pool's `FILE` (default: as the driver finds it)"},
		},
		Action: func(c *cli.Context) error {
			socket, isUnix := strings.CutPrefix(c.String("endpoint"), "unix://")
			switch {
			case !isUnix || socket == "":
				return errors.New("--endpoint must be a Unix socket, such as unix:///run/stowage.sock")
			case len(socket) > csi.MaxSocketPath:
				return fmt.Errorf("--endpoint has a path of %d bytes, and the limit for a socket is %d", len(socket), csi.MaxSocketPath)
			case c.String("node") == "":
				return errors.New("--node is missing; give the name that `kubectl get nodes` shows")
			}
			driver, err := exec.LookPath(c.String("driver"))
			if err != nil {
				return fmt.Errorf("--driver: %w", err)
			}
			var poolVariable []string
			if c.IsSet("pool") {
				// Make the path absolute, or the driver could take it for the name of an installed pool.
				file, err := filepath.Abs(c.String("pool"))
				if err != nil {
					return err
				}
				poolVariable = []string{"STOWAGE_POOL=" + file}
			}
			server, err := csi.New(c.Context, csi.Config{Node: c.String("node"), Command: func(ctx context.Context, args ...string) (*exec.Cmd, error) {
				cmd := agent.Command(ctx, "", driver, args...)
				cmd.Env = append(cmd.Environ(), poolVariable...)
				return cmd, nil
			}})
			if err != nil {
				return err
			}
			return server.Serve(c.Context, socket)
		},
	}
}
