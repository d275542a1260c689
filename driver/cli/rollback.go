package cli

import (
	"context"
	"io"

	"github.com/urfave/cli/v2"

	"stowage/driver/engine"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/watchdog"
)

type rolledBack struct {
	Volume   string `json:"volume"`
	Snapshot string `json:"snapshot"`

	// Kept is the new snapshot that holds the volume's former content.
	Kept string `json:"kept"`
}

func (r rolledBack) Print(w io.Writer) {
	commandline.Printf(w, "rolled volume %q back to snapshot %q; what it held is now snapshot %q\n", r.Volume, r.Snapshot, r.Kept)
}

// rollBack runs `snapshot rollback`. It takes as long as its copy needs, and the pool's timeout limits only the time
// without progress.
func (p *program) rollBack(c *cli.Context) (report, error) {
	found, err := findWithTimeout(c, p.findPool(c))
	if err != nil {
		return nil, err
	}
	e, err := engine.New(found, nil)
	if err != nil {
		return nil, err
	}
	return watchdog.RunWhileAlive(c.Context, found.Timeout, c.Command.Name, func(ctx context.Context, alive func()) (report, error) {
		var bar progressBar
		defer bar.clear()
		kept, err := e.RollBack(ctx, c.Args().First(), func(done, total int64) {
			alive()
			bar.show(done, total)
		})
		if err != nil {
			return nil, err
		}
		return rolledBack{Volume: kept.Volume, Snapshot: c.Args().First(), Kept: kept.Name}, nil
	})
}
