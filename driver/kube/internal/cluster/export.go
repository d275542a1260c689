package cluster

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"

	"stowage/driver/internal/archive"
	"stowage/driver/internal/commandline"
	"stowage/driver/kube/internal/report"
)

// Export writes the tar of a bound claim to a file on this machine, which appears only once it is whole.
func (c *Cluster) Export(ctx context.Context, namespace, claim, file string, live bool) (commandline.Report, error) {
	compression, err := archive.CompressionFor(file)
	if err != nil {
		return nil, err
	}
	pv, err := c.boundVolume(ctx, namespace, claim)
	if err != nil {
		return nil, err
	}
	answers, err := c.askAll(ctx, report.Mounts)
	if err != nil {
		return nil, err
	}
	h, err := c.holderOf(pv, answers)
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
	// With the tar on standard output, the report is on standard error, after anything that was logged.
	printed, err := c.runDriver(ctx, h.node, h.pool.Name, append(args, "--", h.volume.Name, "-"), stopAtFailure{out, stop})
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	done, err := decode[archive.Exported](h.node, h.pool.Name, []byte(printed[strings.LastIndex(printed, "\n{")+1:]), printed, err)
	if err != nil {
		return nil, err
	}
	if done.Length != out.Written() {
		return nil, fmt.Errorf("only %d of the archive's %d bytes have arrived from node %s; try again", out.Written(), done.Length, h.node)
	}
	done.Volume, done.File = claimOf(pv), file
	return done, out.Commit()
}

// stopAtFailure is needed because exec only logs a failure to write, and then waits for ever.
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
