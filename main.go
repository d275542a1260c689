// Stowage is a Kubernetes FlexVolume driver: one executable that gives pods
// size-limited volumes, with no daemon in the mount path.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"stowage/driver/cli"
	"stowage/driver/host"
)

func main() {
	os.Exit(run())
}

func run() int {
	if host.IsGuard() {
		return host.Guard()
	}
	// Further signals change nothing: one from a terminal arrives again through the supervisor.
	ctx, _ := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	return cli.Run(ctx, os.Args)
}
