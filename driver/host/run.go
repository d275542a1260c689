// Package host wraps the node's kernel and tools: mounts, filesystems, loop devices, locks, durable files and the
// command runner. Both the engine and the backends use it. Of the rest of Stowage it imports only package backends, for
// its error kinds and data types.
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
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const (
	// standardPath is appended to PATH, which callers may leave unset or without the sbin directories.
	standardPath    = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	maxOutput       = 16 << 20
	maxErrorSummary = 400
	killWait        = 200 * time.Millisecond
)

var packageOf = map[string]string{
	"blkid":      "util-linux",
	"e2fsck":     "e2fsprogs",
	"mkfs.ext4":  "e2fsprogs",
	"resize2fs":  "e2fsprogs",
	"mkfs.xfs":   "xfsprogs",
	"xfs_growfs": "xfsprogs",
	"losetup":    "util-linux",
	"lvm":        "lvm2",
	"ceph":       "ceph-common",
	"ceph-fuse":  "ceph-fuse",
	"rados":      "ceph-common",
	"rbd":        "ceph-common",
	"rbd-fuse":   "rbd-fuse",
	"rbd-nbd":    "rbd-nbd",
	"mount.nfs":  "nfs-common (or nfs-utils)",
	"restic":     "restic",
	"glusterfs":  "glusterfs-client (or glusterfs-fuse)",
}

type inheritedKey struct{}

// Inherit returns a context under which every tool that is run inherits f. A tool that outlives a killed driver then
// still holds the volume's lock, and keeps its device open.
func Inherit(ctx context.Context, f *os.File) context.Context {
	return context.WithValue(ctx, inheritedKey{}, append(slices.Clip(inherited(ctx)), f))
}

func inherited(ctx context.Context) []*os.File {
	files, _ := ctx.Value(inheritedKey{}).([]*os.File)
	return files
}

// Command is one run of a tool.
type Command struct {
	Name string
	Args []string

	// Stdin is the tool's standard input. Pass secrets this way, because any user can read a process's arguments.
	Stdin []byte

	// Env is added to the tool's environment.
	Env []string

	// MustFinish is for tools that would do damage if they were killed, as one does that
	// rewrites a filesystem in place. At the deadline they are left to run on.
	MustFinish bool
}

// Run runs the tool and returns its standard output. If the tool fails, the error contains the end of its output, and
// ExitStatus extracts its status.
func (c Command) Run(ctx context.Context) ([]byte, error) {
	cmd, err := c.prepare(ctx)
	if err != nil {
		return nil, err
	}
	// Use memory files, not pipes. With pipes, the driver's death would kill the tool with SIGPIPE at its next write.
	var streams [3]*os.File
	for i, content := range [][]byte{c.Stdin, nil, nil} {
		if streams[i], err = memoryFile(content); err != nil {
			return nil, err
		}
		defer streams[i].Close()
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = streams[0], streams[1], streams[2]
	cmd.ExtraFiles = inherited(ctx)
	// Kill the whole process group: the tool may be a script, whose children would otherwise keep the lock.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	if c.MustFinish {
		cmd.Cancel = nil
	}
	exited, err := start(cmd)
	if err != nil {
		return nil, err
	}
	if c.MustFinish {
		// If this fails, the only risk is that a restart of the kubelet kills the tool.
		_ = leaveCgroups(cmd.Process.Pid)
	}
	select {
	case err = <-exited:
	case <-ctx.Done():
		err = ctx.Err()
		// Wait briefly for the killed tool to exit, since until then it holds its device and the volume's lock.
		select {
		case <-exited:
		case <-time.After(killWait):
		}
	}
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("%s did not finish: %w", c.Name, ctx.Err())
	}

	output, readErr := io.ReadAll(io.NewSectionReader(streams[1], 0, maxOutput))
	if err != nil {
		errorOutput, _ := io.ReadAll(io.NewSectionReader(streams[2], 0, maxOutput))
		errorText := c.errorSummary(string(output) + " " + string(errorOutput))
		if strings.Contains(errorText, "Permission denied") {
			errorText += seLinuxHint()
		}
		return output, fmt.Errorf("%s failed (%w): %s", c.Name, err, errorText)
	}
	return output, readErr
}

// errorSummary shortens a tool's output to its end, where the cause usually is, and hides the secret in Stdin.
func (c Command) errorSummary(output string) string {
	if len(c.Stdin) > 0 {
		output = strings.ReplaceAll(output, string(c.Stdin), "[secret]")
	}
	output = strings.Join(strings.Fields(output), " ")
	return output[max(len(output)-maxErrorSummary, 0):]
}

// seLinuxHint returns advice to append to a tool's error if SELinux is enforcing. A policy may confine a tool though it
// does not confine the driver.
func seLinuxHint() string {
	if mode, _ := os.ReadFile("/sys/fs/selinux/enforce"); string(mode) != "1" {
		return ""
	}
	return "; SELinux is enforcing, so look for denials in the audit log"
}

func (c Command) prepare(ctx context.Context) (*exec.Cmd, error) {
	path, err := ToolPath(c.Name)
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, path, c.Args...)
	cmd.Env = slices.Concat(os.Environ(), []string{"LC_ALL=C", "PATH=" + SearchPath()}, c.Env)
	return cmd, nil
}

func start(cmd *exec.Cmd) (exited <-chan error, err error) {
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	result := make(chan error, 1)
	go func() { result <- cmd.Wait() }()
	return result, nil
}

func memoryFile(content []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate("stowage", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "stowage")
	if _, err := f.WriteAt(content, 0); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// SearchPath is the PATH that tools get.
func SearchPath() string { return strings.TrimPrefix(os.Getenv("PATH")+":"+standardPath, ":") }

// ToolPath returns the program that a Command of this name would run.
func ToolPath(name string) (string, error) {
	for _, dir := range filepath.SplitList(SearchPath()) {
		if !filepath.IsAbs(dir) {
			continue
		}
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	return "", backends.ErrUnavailable.Errorf("%s is not installed on this node; install the package %s", name, packageOf[name])
}

// ExitStatus returns the exit status in an error from Run. It is 0 for nil, and -1 if the tool did not start or was
// killed.
func ExitStatus(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	if err != nil {
		return -1
	}
	return 0
}
