package cli

import (
	"context"
	"os"
	"os/signal"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/internal/archive"
)

func export(ctx context.Context, c *cli.Context, inv invocation) (report, error) {
	result := archive.Exported{Volume: inv.args.Get(0), File: inv.args.Get(1), Contents: archive.NewContents()}
	compression, err := archive.CompressionFor(result.File)
	if c.IsSet("compress") {
		compression, err = archive.CompressionNamed(c.String("compress"))
	}
	if err == nil {
		err = compression.Check()
	}
	if err != nil {
		return nil, err
	}
	out, err := archive.Create(ctx, result.File)
	if err != nil {
		return nil, err
	}
	defer out.Discard()
	// Catch SIGPIPE. Otherwise a reader that closes the pipe early would kill this process before it removes its
	// temporary copy.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)

	var bar progressBar
	defer bar.clear()
	request := engine.ReadRequest{Name: result.Volume, Live: c.Bool("live"), Progress: bar.show}
	err = inv.engine.Read(ctx, request, func(ctx context.Context, files engine.Files) error {
		var total int64
		if inv.pool.Kind.Block {
			_, total, _ = host.FilesystemSpace(files.Dir) // the progress bar works without a total
		}
		totals, err := archive.Pack(ctx, files.Dir, out, archive.Options{Compression: compression, ReadAhead: !files.IsLive, Progress: bar.towards(total), Note: result.Note})
		result.Live, result.Entries, result.Bytes = files.IsLive, totals.Entries, totals.Bytes
		return err
	})
	if err == nil {
		err = out.Commit()
	}
	if err != nil {
		return nil, err
	}
	result.Length = out.Written()
	return result, nil
}
