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

// transferCommands are the two ends of `kubectl stowage move`.
func (p *program) transferCommands() []*cli.Command {
	return []*cli.Command{
		{Name: "send", Hidden: true, Action: p.transfer(func(ctx context.Context, s transfer.Side, t target) (transfer.Event, error) {
			return s.Send(ctx, t.engine)
		})},
		{Name: "receive", Hidden: true, Action: p.transfer(func(ctx context.Context, s transfer.Side, _ target) (transfer.Event, error) {
			return s.Receive(ctx)
		})},
	}
}

func (p *program) transfer(run func(context.Context, transfer.Side, target) (transfer.Event, error)) cli.ActionFunc {
	return func(c *cli.Context) error {
		// Otherwise a peer that has gone would kill the call before it had cleaned up.
		signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
		transfer.Widen(os.Stdin)
		transfer.Widen(os.Stdout)
		var done transfer.Event
		_, err := p.withNoDeadline(func(ctx context.Context, _ *cli.Context, t target) (_ report, err error) {
			resident.ReleaseStartUpPages(unix.MADV_DONTNEED)
			debug.SetGCPercent(40) // most of the heap is buffers, which are kept to the end
			done, err = run(ctx, transfer.Side{Pool: t.pool, In: os.Stdin, Out: p.stdout, Events: p.stderr}, t)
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
