// Package host is the node's kernel and tools: mounts, filesystems, locks,
// durable files and the command runner.
package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const (
	// standardPath serves callers whose PATH is unset or lacks sbin.
	standardPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	maxOutput    = 1 << 20
	maxComplaint = 400
)

var packageOf = map[string]string{
	"blkid":      "util-linux",
	"e2fsck":     "e2fsprogs",
	"mkfs.ext4":  "e2fsprogs",
	"resize2fs":  "e2fsprogs",
	"mkfs.xfs":   "xfsprogs",
	"xfs_growfs": "xfsprogs",
}

type inheritedKey struct{}

// Inherit returns a context whose tools keep f open. A tool that outlives a
// killed driver then still holds its lock, and its device.
func Inherit(ctx context.Context, f *os.File) context.Context {
	return context.WithValue(ctx, inheritedKey{}, append(slices.Clip(inherited(ctx)), f))
}

func inherited(ctx context.Context) []*os.File {
	files, _ := ctx.Value(inheritedKey{}).([]*os.File)
	return files
}

// command is one run of a tool.
type command struct {
	name string
	args []string

	// mustFinish is for tools that rewrite a filesystem in place, and would
	// damage it if killed. At the deadline they are left to run on.
	mustFinish bool
}

// run returns what the tool printed on both streams. If the tool failed, the
// error wraps an *exec.ExitError.
func (c command) run(ctx context.Context) ([]byte, error) {
	searchPath := strings.TrimPrefix(os.Getenv("PATH")+":"+standardPath, ":")
	path, err := findTool(c.name, searchPath)
	if err != nil {
		return nil, err
	}
	// With a pipe, the driver's death would kill the tool at its next write.
	fd, err := unix.MemfdCreate(c.name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("capturing the output of %s: %w", c.name, err)
	}
	capture := os.NewFile(uintptr(fd), c.name)
	defer capture.Close()

	cmd := exec.CommandContext(ctx, path, c.args...)
	cmd.Env = append(os.Environ(), "LC_ALL=C", "PATH="+searchPath)
	cmd.Stdout, cmd.Stderr = capture, capture
	cmd.ExtraFiles = inherited(ctx)
	if c.mustFinish {
		cmd.Cancel = nil
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("starting %s: %w", c.name, err)
	}
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	select {
	case err = <-exited:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("%s did not finish: %w", c.name, ctx.Err())
	}

	output, readErr := io.ReadAll(io.NewSectionReader(capture, 0, maxOutput))
	if err != nil {
		complaint := strings.Join(strings.Fields(string(output)), " ")
		return output, fmt.Errorf("%s failed (%w): %s", c.name, err, complaint[:min(len(complaint), maxComplaint)])
	}
	return output, readErr
}

func findTool(name, searchPath string) (string, error) {
	for _, dir := range filepath.SplitList(searchPath) {
		if !filepath.IsAbs(dir) {
			continue
		}
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	return "", backends.ErrUnavailable.Errorf("%s is not installed on this node; install the package %s", name, packageOf[name])
}

// exitStatus is 0 for no error, and -1 for a tool that did not exit by itself.
func exitStatus(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	if err != nil {
		return -1
	}
	return 0
}
