package protect

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"

	"stowage/driver/internal/archive"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/cluster"
)

// Export writes a tar of a bound claim to a file on this machine. The file appears only once it is complete.
func Export(ctx context.Context, c *cluster.Cluster, namespace, claim, file string, live bool) (commandline.Report, error) {
	compression, err := archive.CompressionFor(file)
	if err != nil {
		return nil, err
	}
	pv, h, err := c.LocateClaim(ctx, namespace, claim)
	if err != nil {
		return nil, err
	}
	out, err := archive.Create(ctx, file)
	if err != nil {
		return nil, err
	}
	defer out.Discard()

	args := []string{"export", "-o=json", "--live=" + strconv.FormatBool(live)}
	if compression != "" {
		args = append(args, "--compress="+string(compression))
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	// The tar goes to standard output, so the driver prints its report on standard error, after any log lines.
	printed, err := c.RunDriver(ctx, h.Node, h.Pool.Name, append(args, "--", h.Volume.Name, "-"), stopAtFailure{out, stop})
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	done, err := cluster.Decode[archive.Exported](h.Node, h.Pool.Name, []byte(printed[strings.LastIndex(printed, "\n{")+1:]), printed, err)
	if err != nil {
		return nil, err
	}
	if done.Length != out.Written() {
		return nil, fmt.Errorf("only %d of the archive's %d bytes have arrived from node %s; try again", out.Written(), done.Length, h.Node)
	}
	done.Volume, done.File = cluster.ClaimOf(pv), file
	return done, out.Commit()
}

// stopAtFailure cancels the export when a write fails. client-go's exec only logs such a failure, and then waits for
// ever.
type stopAtFailure struct {
	to   io.Writer
	stop context.CancelCauseFunc
}

func (s stopAtFailure) Write(output []byte) (int, error) {
	if _, err := s.to.Write(output); err != nil {
		s.stop(err)
	}
	return len(output), nil
}
