package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/internal/commandline"
)

func (p *program) archiveCommands() []command {
	return []command{
		{"export", "NAME FILE", "Write the files of a volume, or of snapshot:NAME, as a tar; - is standard output, and .gz or .zst compresses", []cli.Flag{
			&cli.BoolFlag{Name: "live", Usage: "read the volume itself, and not a temporary copy of one instant"},
		}, p.withNoDeadline(export)},
		{"import", "NAME SOURCE", "Make a new volume from a tar, a directory, or - for standard input", []cli.Flag{
			&cli.StringFlag{Name: "size", Usage: "the volume's `SIZE`, such as 10Gi (default: one that fits)"},
			&cli.StringFlag{Name: "fs-type", Usage: "the `FILESYSTEM` of a block volume: ext4 or xfs"},
			&cli.StringFlag{Name: "namespace", Usage: "the `NAMESPACE` that is to own it"},
			&cli.StringFlag{Name: "claim", Usage: "record the `NAMESPACE/CLAIM` that it is for"},
		}, p.withNoDeadline(importVolume)},
	}
}

// withNoDeadline is withEngine for a command that takes as long as its data needs.
// Once it is interrupted, it has the pool's timeout to remove what it has made.
func (p *program) withNoDeadline(run func(context.Context, *cli.Context, target) (report, error)) func(*cli.Context) (report, error) {
	return func(c *cli.Context) (_ report, err error) {
		t := target{args: c.Args()}
		if c.Command.Name == "export" && isStandardOutput(t.args.Get(1)) {
			c.App.Writer = c.App.ErrWriter // nothing but the tar goes there, not even a failure in JSON
		}
		if t.pool, err = inTime(c, p.findPool(c)); err != nil {
			return nil, err
		}
		if t.engine, err = engine.New(t.pool, nil); err != nil {
			return nil, err
		}
		debug.SetGCPercent(100) // the roomy heap is for short calls, and would be five times a compressor's buffers
		patience, giveUp := context.WithCancel(context.WithoutCancel(c.Context))
		defer giveUp()
		defer context.AfterFunc(c.Context, func() { time.AfterFunc(t.pool.Timeout+engine.RollbackTime, giveUp) })()

		var result report
		var failure error
		if host.Within(patience, func() error {
			result, failure = run(c.Context, c, t)
			return nil
		}) != nil {
			return nil, fmt.Errorf("%s is stuck, perhaps on a failing disk or a dead server, and `stowage gc` removes what it has left: %w", c.Command.Name, c.Err())
		}
		return result, failure
	}
}

// openPatiently can be interrupted while it waits for the other end of a FIFO.
func openPatiently(ctx context.Context, name string, flags int) (*os.File, error) {
	var f *os.File
	if err := host.Within(ctx, func() (err error) {
		f, err = os.OpenFile(name, flags, 0)
		return err
	}); err != nil {
		return nil, err
	}
	return f, nil
}

// contents is what an export or an import has carried.
type contents struct {
	Entries int64 `json:"entries"`
	Bytes   int64 `json:"bytes"`

	// Notes are the first of the things that were not kept as they were, and NoteCount counts them all.
	Notes     []note `json:"notes"`
	NoteCount int    `json:"noteCount"`
}

type note struct {
	Path    string `json:"path"`
	Problem string `json:"problem"`
}

func newContents() contents { return contents{Notes: []note{}} }

func (c *contents) note(path, problem string) {
	const most = 100
	if c.NoteCount++; len(c.Notes) < most {
		c.Notes = append(c.Notes, note{path, problem})
	}
}

func (c contents) summary() string {
	size := backends.FormatSize(c.Bytes)
	if c.Bytes < 1024 {
		size += " bytes"
	}
	return fmt.Sprintf("%s in %d entries", size, c.Entries)
}

func (c contents) printNotes(w io.Writer) {
	for _, n := range c.Notes {
		commandline.Printf(w, "\"%s\": %s\n", n.Path, n.Problem)
	}
	if more := c.NoteCount - len(c.Notes); more > 0 {
		fmt.Fprintf(w, "and %d more such\n", more)
	}
}

// towards returns the function that shows progress to a total which is only an
// estimate, or is zero if there is none.
func (b *progressBar) towards(total int64) func(done int64) {
	if !term.IsTerminal(int(os.Stderr.Fd())) {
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
