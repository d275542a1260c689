package glusterfs

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/sharedfs"
	"stowage/driver/host"
)

// logDir is rotated by the distribution's package.
const logDir = "/var/log/glusterfs"

func (backend) ExamineNode(context.Context) []backends.Finding {
	return append(host.NeedTools(backends.Fault, "glusterfs"), host.NeedDevice("/dev/fuse", "fuse")...)
}

func (f filesystem) Mount(ctx context.Context, c sharedfs.Client) error {
	if err := os.MkdirAll(logDir, 0o755); err != nil {
		return err
	}
	logFile := filepath.Join(logDir, "stowage-"+f.Pool+"-"+c.Name+".log")
	args := []string{"--no-daemon", "--volfile-id=" + c.Share, "--log-level=WARNING", "--log-file=" + logFile}
	if c.Private {
		args = append(args, quotaClientFlag)
	}
	if c.Subdir != "" {
		args = append(args, "--subdir-mount=/"+c.Subdir)
	}
	for option := range strings.FieldsFuncSeq(f.Settings["clientOptions"], func(r rune) bool { return r == ',' }) {
		args = append(args, "--"+option)
	}
	for server := range strings.SplitSeq(f.Settings["servers"], ",") {
		args = append(args, "--volfile-server="+server)
	}
	err := c.Serve(ctx, host.Command{Name: "glusterfs", Args: append(args, c.MountPoint)})
	if err == nil || errors.As(err, new(backends.Failure)) {
		return err
	}
	return backends.ErrUnavailable.Errorf("cannot mount %s from %s (%w); check that it is started and admits this node, and see %s", c.Title, f.Settings["servers"], err, logFile)
}
