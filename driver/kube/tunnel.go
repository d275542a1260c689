package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/urfave/cli/v2"
	utilexec "k8s.io/client-go/util/exec"

	"stowage/driver/internal/transfer"
	"stowage/driver/kube/internal/agent"
	"stowage/driver/kube/internal/tunnel"
)

// tunnelCommand is the hidden command that `kubectl stowage move` runs in the source's and the destination's agent
// containers.
func tunnelCommand() *cli.Command {
	return &cli.Command{
		Name: "tunnel", Hidden: true, ArgsUsage: "send|receive", Flags: []cli.Flag{&cli.StringFlag{Name: "pool"}},
		Action: func(c *cli.Context) error {
			self, err := os.Executable()
			if err != nil {
				return err
			}
			role := c.Args().First()
			if role != "send" && role != "receive" {
				return usageError(c, errors.New("say send or receive"), false)
			}
			// Catch SIGPIPE. Otherwise this process would die as soon as `kubectl stowage` disconnects, without waiting
			// for the driver to clean up.
			signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
			err = tunnel.End{IsReceiver: role == "receive", In: os.Stdin, Out: os.Stdout, Events: os.Stderr, Driver: func(ctx context.Context) *exec.Cmd {
				driver := agent.Command(ctx, "", filepath.Join(filepath.Dir(self), "stowage"), "--pool="+c.String("pool"), role)
				driver.WaitDelay = 0 // do not kill it: the driver limits its own cleanup time
				return driver
			}}.Run(c.Context)
			if err == nil {
				return nil
			}
			if exit, isDrivers := errors.AsType[*exec.ExitError](err); !isDrivers || !exit.Exited() {
				transfer.Failure(err).Report(os.Stderr)
			}
			return utilexec.CodeExitError{Err: err, Code: 1}
		},
	}
}
