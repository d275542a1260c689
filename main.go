// Stowage is a Kubernetes FlexVolume driver: one executable that gives pods
// size-limited volumes, with no daemon in the mount path.
//
// A call is too short to gain from adapting GOMAXPROCS to its cgroup's CPU limit, so that is turned off.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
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
	return cli.Run(untilSignal(), os.Args)
}

// untilSignal returns a context that SIGINT or SIGTERM cancels. It does not wait until the handler is installed,
// because that takes a twentieth of a short call. A signal that comes sooner kills the process, which every call is
// built to survive.
func untilSignal() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		// Only the first signal counts, because one from a terminal arrives a second time through the supervisor.
		signals := make(chan os.Signal, 1)
		signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
		<-signals
		cancel()
	}()
	return ctx
}
