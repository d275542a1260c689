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
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const (
	// standardPath serves callers whose PATH is unset or lacks sbin.
	standardPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	maxOutput    = 16 << 20
	maxComplaint = 400
	dyingTime    = 200 * time.Millisecond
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

// Inherit returns a context whose tools keep f open. A tool that outlives a
// killed driver then still holds its lock, and its device.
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

	// Stdin is how a tool gets a secret, which its arguments would show to all.
	Stdin []byte

	// Env is added to the tool's environment.
	Env []string

	// MustFinish is for tools that would do damage if they were killed, as one does that
	// rewrites a filesystem in place. At the deadline they are left to run on.
	MustFinish bool
}

// Run returns the tool's standard output. If the tool fails, the error has what
// it said, and gives its status to ExitStatus.
func (c Command) Run(ctx context.Context) ([]byte, error) {
	cmd, err := c.prepare(ctx)
	if err != nil {
		return nil, err
	}
	// With pipes, the driver's death would kill the tool at its next write.
	var streams [3]*os.File
	for i, content := range [][]byte{c.Stdin, nil, nil} {
		if streams[i], err = memoryFile(content); err != nil {
			return nil, err
		}
		defer streams[i].Close()
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = streams[0], streams[1], streams[2]
	cmd.ExtraFiles = inherited(ctx)
	// The tool may be a script, whose children would otherwise keep the lock.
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
		_ = leaveCgroups(cmd.Process.Pid) // failing that, only a restart of the kubelet cuts it short
	}
	select {
	case err = <-exited:
	case <-ctx.Done():
		err = ctx.Err()
		// Until a killed tool is gone, it holds its device and the volume's lock.
		select {
		case <-exited:
		case <-time.After(dyingTime):
		}
	}
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("%s did not finish: %w", c.Name, ctx.Err())
	}

	output, readErr := io.ReadAll(io.NewSectionReader(streams[1], 0, maxOutput))
	if err != nil {
		errorOutput, _ := io.ReadAll(io.NewSectionReader(streams[2], 0, maxOutput))
		complaint := c.complaint(string(output) + " " + string(errorOutput))
		if strings.Contains(complaint, "Permission denied") {
			complaint += seLinuxHint()
		}
		return output, fmt.Errorf("%s failed (%w): %s", c.Name, err, complaint)
	}
	return output, readErr
}

// complaint keeps the end of what a tool said, which is where it concludes.
func (c Command) complaint(said string) string {
	if len(c.Stdin) > 0 {
		said = strings.ReplaceAll(said, string(c.Stdin), "[secret]")
	}
	said = strings.Join(strings.Fields(said), " ")
	return said[max(len(said)-maxComplaint, 0):]
}

// seLinuxHint is for a tool's failure, since a policy may confine the tool though not the driver.
func seLinuxHint() string {
	if mode, _ := os.ReadFile("/sys/fs/selinux/enforce"); string(mode) != "1" {
		return ""
	}
	return "; SELinux is enforcing, so look for denials in the audit log"
}

func (c Command) prepare(ctx context.Context) (*exec.Cmd, error) {
	path, err := findTool(c.Name)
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
func ToolPath(name string) (string, error) { return findTool(name) }

func findTool(name string) (string, error) {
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

// ExitStatus is 0 for no error, and -1 for a tool that did not exit by itself.
func ExitStatus(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	if err != nil {
		return -1
	}
	return 0
}
