package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"
	utilexec "k8s.io/client-go/util/exec"

	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/agent"
)

// driverCommand is the hidden command through which `kubectl stowage` runs the driver in an agent's container. It
// interrupts the driver when standard input closes, which happens if `kubectl stowage` is interrupted or killed.
func driverCommand() *cli.Command {
	return &cli.Command{
		Name: "driver", Hidden: true, ArgsUsage: "-- ARGUMENT...", Flags: []cli.Flag{&cli.BoolFlag{Name: "progress"}},
		Action: func(c *cli.Context) error {
			ctx, interrupt := context.WithCancel(c.Context)
			defer interrupt()
			go func() {
				_, _ = io.Copy(io.Discard, os.Stdin) // a read error counts as closed too
				interrupt()
			}()
			signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

			driver := agent.Command(ctx, "", "/stowage", c.Args().Slice()...)
			driver.WaitDelay = 0 // do not kill it: the driver limits its own cleanup time
			driver.Stdout, driver.Stderr = relay{os.Stdout, interrupt}, relay{os.Stderr, interrupt}
			if c.Bool("progress") {
				driver.Env = append(os.Environ(), commandline.ProgressVariable+"=1")
			}
			err := driver.Run()
			if driver.ProcessState != nil && driver.ProcessState.Success() {
				return nil // it finished before the interrupt took effect
			}
			if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
				return utilexec.CodeExitError{Err: err, Code: exit.ExitCode()}
			}
			return err
		},
	}
}

// relay forwards the driver's output. On a write error it interrupts the driver and discards the output, because a
// driver that wrote to a closed pipe would die before cleaning up.
type relay struct {
	to        io.Writer
	interrupt func()
}

func (r relay) Write(output []byte) (int, error) {
	if _, err := r.to.Write(output); err != nil {
		r.interrupt()
	}
	return len(output), nil
}
