// Stowage is a Kubernetes FlexVolume driver: one executable that gives pods
// size-limited volumes, with no daemon in the mount path.
//
// A call is too short to gain from the runtime's search for its cgroup's CPU limit.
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

// untilSignal does not wait for the handler, whose threads take a twentieth of a call to start.
// A signal that comes before them is a kill, as it is a moment earlier, and every call survives that.
func untilSignal() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		// Further signals change nothing: one from a terminal arrives again through the supervisor.
		signals := make(chan os.Signal, 1)
		signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
		<-signals
		cancel()
	}()
	return ctx
}
