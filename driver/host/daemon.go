package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Serve starts a long-running tool that serves a mount or a device, and returns once ready reports true. If that fails,
// it kills the tool. The tool must stay in the foreground. It gets c.Stdin, and inherits neither the volume's lock nor
// the caller's streams.
func (c Command) Serve(ctx context.Context, ready func() (bool, error)) (*os.Process, error) {
	return c.serve(ctx, func(int) error { return nil }, ready)
}

func (c Command) serve(ctx context.Context, started func(pid int) error, ready func() (bool, error)) (*os.Process, error) {
	cmd, err := c.prepare(context.WithoutCancel(ctx))
	if err != nil {
		return nil, err
	}
	stdin, err := memoryFile(c.Stdin)
	if err != nil {
		return nil, err
	}
	defer stdin.Close()
	stderr, err := cappedMemoryFile()
	if err != nil {
		return nil, err
	}
	defer stderr.Close()
	cmd.Stdin, cmd.Stderr, cmd.Dir, cmd.SysProcAttr = stdin, stderr, "/", &syscall.SysProcAttr{Setsid: true}
	exited, err := start(cmd)
	if err != nil {
		return nil, err
	}

	if err := started(cmd.Process.Pid); err != nil {
		_ = cmd.Process.Kill()
		return nil, err
	}

	// Poll in a goroutine, because ready may block in the kernel until the tool answers or dies.
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	answered := make(chan error, 1)
	go func() { answered <- Poll(waiting, ready) }()
	select {
	case err = <-answered:
	case <-ctx.Done():
		err = ctx.Err()
	case err = <-exited:
		err = errors.Join(errors.New("it exited"), err)
	}
	if err != nil {
		_ = cmd.Process.Kill()
		output, _ := io.ReadAll(io.NewSectionReader(stderr, 0, maxOutput)) // it only adds to err
		if errorText := c.errorSummary(strings.TrimRight(string(output), "\x00")); errorText != "" {
			err = fmt.Errorf("%w: %s", err, errorText)
		}
		return nil, fmt.Errorf("%s did not start: %w%s", c.Name, err, seLinuxHint())
	}
	return cmd.Process, nil
}

// cappedMemoryFile returns a file of zeroes that cannot grow. A tool that runs for months can
// write its errors there without filling the node's memory: beyond the end, its writes fail.
func cappedMemoryFile() (*os.File, error) {
	const size = 16 << 10
	fd, err := unix.MemfdCreate("stowage", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "stowage")
	if err = f.Truncate(size); err == nil {
		_, err = unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW)
	}
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("making a file for a tool's errors: %w", err)
	}
	return f, nil
}

// ServeLastingly is Serve for a tool that pods depend on. It moves the tool out of the caller's cgroups, because a
// restart of the kubelet may kill every process in those.
func (c Command) ServeLastingly(ctx context.Context, ready func() (bool, error)) error {
	// Move the tool before it is ready. If this call is killed, the next one uses the running tool as it finds it.
	_, err := c.serve(ctx, func(pid int) error {
		// ESRCH means that the tool has exited, which serve reports more clearly.
		if err := leaveCgroups(pid); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("moving %s out of its caller's cgroup: %w", c.Name, err)
		}
		return nil
	}, ready)
	return err
}

func leaveCgroups(pid int) error {
	hierarchies, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return !strings.HasPrefix(m.FSType, "cgroup") || !Contains("/sys/fs/cgroup", m.Mountpoint), false
	})
	errs := []error{err}
	join := func(cgroup string) error {
		return os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0)
	}
	for _, h := range hierarchies {
		// In a container, the top cgroup is not the real root, and may refuse processes because it has children.
		if err = join(h.Mountpoint); errors.Is(err, unix.EBUSY) {
			own := filepath.Join(h.Mountpoint, "stowage")
			err = errors.Join(os.MkdirAll(own, 0o755), join(own))
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Arguments returns the command line of a process, given its directory in /proc.
func Arguments(proc string) []string {
	cmdline, _ := os.ReadFile(filepath.Join(proc, "cmdline")) // it may have exited
	return strings.Split(string(cmdline), "\x00")
}

// Server identifies a tool that Serve started, in this call or in an earlier one.
type Server struct {
	Tool string

	// Marks are arguments that tell this process from other instances of the tool.
	Marks []string
}

// Is reports whether a directory in /proc belongs to the server.
func (s Server) Is(proc string) bool {
	args := Arguments(proc)
	return filepath.Base(args[0]) == s.Tool && !slices.ContainsFunc(s.Marks, func(mark string) bool { return !slices.Contains(args, mark) })
}

// find opens the server's directory in /proc. It returns nil if the server is not running.
func (s Server) find() *os.File {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	if i := slices.IndexFunc(processes, s.Is); i >= 0 {
		proc, _ := os.Open(processes[i])
		return proc
	}
	return nil
}

// Signal sends a signal to the server, if it is running. It uses a pidfd, because a pid may be reused, or may belong to
// another pid namespace.
func (s Server) Signal(signal unix.Signal) {
	if proc := s.find(); proc != nil {
		defer proc.Close()
		if s.Is(proc.Name()) {
			_ = unix.PidfdSendSignal(int(proc.Fd()), signal, nil, 0)
		}
	}
}

// End waits for the server to exit after its mount or device has been removed, and kills it if it does not.
func (s Server) End(ctx context.Context) {
	// On a busy node, a client can take seconds to disconnect from its storage.
	const timeout = 10 * time.Second
	proc := s.find()
	if proc == nil {
		return
	}
	defer proc.Close()
	shortCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if Poll(shortCtx, func() (bool, error) { return !s.Is(proc.Name()), nil }) != nil {
		s.Signal(unix.SIGKILL)
	}
}
