package cli

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"time"

	"github.com/urfave/cli/v2"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/internal/archive"
	"stowage/driver/internal/commandline"
)

func (p *program) archiveCommands() []command {
	return []command{
		{"export", "NAME FILE", "Write the files of a volume, or of snapshot:NAME, as a tar; - is standard output, and .gz or .zst compresses", []cli.Flag{
			&cli.BoolFlag{Name: "live", Usage: "read the volume itself, and not a temporary copy of one instant"},
			&cli.StringFlag{Name: "compress", Usage: "the `FORMAT`, gzip or zstd, whatever FILE's name"},
		}, p.withNoDeadline(export)},
		{"import", "NAME SOURCE", "Make a new volume from a tar, a directory, or - for standard input", []cli.Flag{
			&cli.StringFlag{Name: "size", Usage: "the volume's `SIZE`, such as 10Gi (default: one that fits)"},
			&cli.StringFlag{Name: "fs-type", Usage: "the `FILESYSTEM` of a block volume: ext4 or xfs"},
			&cli.StringFlag{Name: "namespace", Usage: "the `NAMESPACE` that is to own it"},
			&cli.StringFlag{Name: "claim", Usage: "record the `NAMESPACE/CLAIM` that it is for"},
		}, p.withNoDeadline(importVolume)},
	}
}

// withNoDeadline is withEngine for a command that takes as long as its data needs. After an interrupt, the command gets
// the pool's timeout to clean up.
func (p *program) withNoDeadline(run func(context.Context, *cli.Context, invocation) (report, error)) func(*cli.Context) (report, error) {
	return func(c *cli.Context) (_ report, err error) {
		inv := invocation{args: c.Args()}
		if c.Command.Name == "export" && archive.IsStandardOutput(inv.args.Get(1)) {
			c.App.Writer = c.App.ErrWriter // standard output must carry only the tar, and no failure in JSON
		}
		if inv.pool, err = findWithTimeout(c, p.findPool(c)); err != nil {
			return nil, err
		}
		if inv.engine, err = engine.New(inv.pool, nil); err != nil {
			return nil, err
		}
		// Undo package roomyheap, which suits short calls. Its heap would be five times the size of a compressor's
		// buffers.
		debug.SetGCPercent(100)
		waitCtx, cancel := host.WithGracePeriod(c.Context, inv.pool.Timeout+engine.RollbackTime)
		defer cancel()

		var result report
		var failure error
		if host.Within(waitCtx, func() error {
			result, failure = run(c.Context, c, inv)
			return nil
		}) != nil {
			return nil, fmt.Errorf("%s is stuck, perhaps on a failing disk or a dead server, and `stowage gc` removes what it has left: %w", c.Command.Name, c.Err())
		}
		return result, failure
	}
}

// towards returns a function that shows progress towards an estimated total, which is zero if there is no estimate. It
// returns nil if progress is not shown.
func (b *progressBar) towards(total int64) func(done int64) {
	if !commandline.ShowsProgress() {
		return nil
	}
	return func(done int64) {
		if done < total {
			b.show(done, total)
		} else if time.Since(b.drawn) > 100*time.Millisecond {
			b.drawn = time.Now()
			fmt.Fprintf(os.Stderr, "\r%s\x1b[K", backends.FormatSize(done))
		}
	}
}
