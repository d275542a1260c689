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
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	return cli.Run(ctx, os.Args)
}
