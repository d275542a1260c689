package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
)

type snapshot struct {
	Name   string    `json:"name"`
	Volume string    `json:"volume"`
	Size   int64     `json:"size"`
	Taken  time.Time `json:"taken"`
	Claim  string    `json:"claim,omitempty"`

	VolumeMode string `json:"volumeMode,omitempty"`
}

func snapshotOf(s engine.Snapshot) snapshot {
	return snapshot{s.Name, s.Volume, s.Size, s.Taken, s.Claim, volumeMode(s.Block)}
}

func (s snapshot) Print(w io.Writer) {
	commandline.Printf(w, "took snapshot %q of volume %q\n", s.Name, s.Volume)
}

type snapshots []snapshot

func (list snapshots) Print(w io.Writer) {
	fmt.Fprintln(w, "NAME\tVOLUME\tSIZE\tTAKEN\tCLAIM")
	for _, s := range list {
		commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\n", s.Name, s.Volume, backends.FormatSize(s.Size), s.Taken.Format(time.RFC3339), cmp.Or(s.Claim, "-"))
	}
}

func takeSnapshot(ctx context.Context, inv invocation) (report, error) {
	var bar progressBar
	defer bar.clear()
	take := inv.engine.TakeSnapshot
	if inv.reuse {
		take = inv.engine.EnsureSnapshot
	}
	taken, err := take(ctx, inv.args.Get(0), inv.args.Get(1), bar.show)
	if err != nil {
		return nil, err
	}
	return snapshotOf(taken), nil
}

func listSnapshots(ctx context.Context, inv invocation) (report, error) {
	found, err := inv.engine.Snapshots(ctx)
	return rowsOf[snapshots](found, err, snapshotOf)
}

func removeSnapshot(ctx context.Context, inv invocation) (report, error) {
	if err := inv.engine.DeleteSnapshot(ctx, inv.args.First()); err != nil {
		return nil, err
	}
	return message{Status: flex.Success, Message: fmt.Sprintf("removed snapshot %q", inv.args.First())}, nil
}

// progressBar draws progress on standard error, if [commandline.ShowsProgress] says so.
type progressBar struct{ drawn time.Time }

func (b *progressBar) show(done, total int64) {
	const width, period = 30, 100 * time.Millisecond
	if total == 0 || done < total && time.Since(b.drawn) < period || !commandline.ShowsProgress() {
		return
	}
	b.drawn = time.Now()
	fmt.Fprintf(os.Stderr, "\r[%-*s] %s of %s\x1b[K", width, strings.Repeat("#", int(done*width/total)), backends.FormatSize(done), backends.FormatSize(total))
}

func (b *progressBar) clear() {
	if !b.drawn.IsZero() {
		fmt.Fprintf(os.Stderr, "\r\x1b[K")
	}
}
