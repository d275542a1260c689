//go:build !lite

package cli

import (
	"context"
	"os"
	"os/signal"
	"runtime/debug"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"stowage/driver/internal/resident"
	"stowage/driver/internal/transfer"
)

// transferCommands returns the hidden commands send and receive, which are the two ends of `kubectl stowage move`.
func (p *program) transferCommands() []*cli.Command {
	return []*cli.Command{
		{Name: "send", Hidden: true, Action: p.transfer(func(ctx context.Context, s transfer.Side, inv invocation) (transfer.Event, error) {
			return s.Send(ctx, inv.engine)
		})},
		{Name: "receive", Hidden: true, Action: p.transfer(func(ctx context.Context, s transfer.Side, _ invocation) (transfer.Event, error) {
			return s.Receive(ctx)
		})},
	}
}

func (p *program) transfer(run func(context.Context, transfer.Side, invocation) (transfer.Event, error)) cli.ActionFunc {
	return func(c *cli.Context) error {
		// Catch SIGPIPE. Otherwise the loss of the peer would kill this process before it has cleaned up.
		signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
		transfer.GrowPipe(os.Stdin)
		transfer.GrowPipe(os.Stdout)
		var done transfer.Event
		_, err := p.withNoDeadline(func(ctx context.Context, _ *cli.Context, inv invocation) (_ report, err error) {
			resident.ReleaseStartUpPages(unix.MADV_DONTNEED)
			debug.SetGCPercent(40) // most of the heap is buffers, which are kept to the end
			done, err = run(ctx, transfer.Side{Pool: inv.pool, In: os.Stdin, Out: p.stdout, Events: p.stderr}, inv)
			return nil, err
		})(c)
		if err != nil {
			p.status = 1
			transfer.Failure(err).Report(p.stderr)
		} else {
			done.Report(p.stderr)
		}
		return nil
	}
}
