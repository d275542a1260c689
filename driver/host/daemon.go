package host

import (
	"context"
	"errors"
	"fmt"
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

// Serve starts a tool that stays in the foreground to serve a mount or a
// device, and returns once ready says so. If that fails, the tool is killed.
// It inherits nothing but its Stdin: not the lock, and not the caller's streams.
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
	cmd.Stdin, cmd.Dir, cmd.SysProcAttr = stdin, "/", &syscall.SysProcAttr{Setsid: true}
	exited, err := start(cmd)
	if err != nil {
		return nil, err
	}

	if err := started(cmd.Process.Pid); err != nil {
		_ = cmd.Process.Kill()
		return nil, err
	}

	// ready may block in the kernel until the tool answers or dies.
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
		return nil, fmt.Errorf("%s did not start: %w%s", c.Name, err, seLinuxHint())
	}
	return cmd.Process, nil
}

// ServeLastingly is Serve for a tool that pods depend on. It leaves the
// caller's cgroups, all of whose processes a restart of the kubelet may kill.
func (c Command) ServeLastingly(ctx context.Context, ready func() (bool, error)) error {
	// It does so at once: if this call is killed, the next adopts the tool where it is.
	_, err := c.serve(ctx, func(pid int) error {
		// A tool that has exited already is reported as that.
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
		// In a container the top is not the real root, and may only have children.
		if err = join(h.Mountpoint); errors.Is(err, unix.EBUSY) {
			own := filepath.Join(h.Mountpoint, "stowage")
			err = errors.Join(os.MkdirAll(own, 0o755), join(own))
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Arguments returns the command line of the process with this directory in /proc.
func Arguments(proc string) []string {
	cmdline, _ := os.ReadFile(filepath.Join(proc, "cmdline")) // it may have exited
	return strings.Split(string(cmdline), "\x00")
}

// Server picks out a tool that Serve started, in this call or another.
type Server struct {
	Tool string

	// Marks are arguments that only that run of the tool has.
	Marks []string
}

// Is reports whether a directory in /proc is its.
func (s Server) Is(proc string) bool {
	args := Arguments(proc)
	return filepath.Base(args[0]) == s.Tool && !slices.ContainsFunc(s.Marks, func(mark string) bool { return !slices.Contains(args, mark) })
}

// find returns its directory in /proc, or nil if it is not running.
func (s Server) find() *os.File {
	processes, _ := filepath.Glob("/proc/[0-9]*")
	if i := slices.IndexFunc(processes, s.Is); i >= 0 {
		proc, _ := os.Open(processes[i])
		return proc
	}
	return nil
}

// Signal goes by descriptor, since a pid may be reused, or be of another namespace.
func (s Server) Signal(signal unix.Signal) {
	if proc := s.find(); proc != nil {
		defer proc.Close()
		if s.Is(proc.Name()) {
			_ = unix.PidfdSendSignal(int(proc.Fd()), signal, nil, 0)
		}
	}
}

// End waits for it to exit, now that its mount or device is gone, and kills it if it does not.
func (s Server) End(ctx context.Context) {
	const patience = 10 * time.Second // on a busy node, signing off from its server takes seconds
	proc := s.find()
	if proc == nil {
		return
	}
	defer proc.Close()
	brief, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if Poll(brief, func() (bool, error) { return !s.Is(proc.Name()), nil }) != nil {
		s.Signal(unix.SIGKILL)
	}
}
