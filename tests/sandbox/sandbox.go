// Package sandbox runs a package's tests as root in private namespaces, with no network. When the tests end, the kernel
// kills their processes and removes their mounts.
package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"stowage/driver/host"
)

// The test binary runs three times: outside, as process 1, and as the tests.
const (
	stageVariable = "STOWAGE_TEST_STAGE"
	asInit        = "init"
	asTests       = "tests"
)

// scratchPrefix starts the path of each sandbox's files. It is not in /tmp, which
// is often in memory, where direct I/O and reservations differ.
const scratchPrefix = "/var/tmp/stowage-test-"

// Options adds to what Main sets up.
type Options struct {
	// Prepare runs outside the sandbox, with a directory that outlasts the tests.
	Prepare func(scratch string) error

	// Cgroups gives the tests cgroup hierarchies of their own.
	Cgroups bool
}

// Main is the body of a TestMain.
func Main(m *testing.M, o Options) {
	var status int
	var err error
	switch stage := os.Getenv(stageVariable); {
	case host.IsGuard():
		status = host.Guard()
	case stage == asTests:
		status = m.Run()
	case stage == asInit:
		status, err = runInit()
	case os.Geteuid() == 0:
		status, err = enter(o)
	case inCI():
		err = errors.New("these tests need root")
	default:
		fmt.Println("skipped: these tests need root; run `make test`")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "sandbox:", err)
		status = 1
	}
	os.Exit(status)
}

func enter(o Options) (status int, err error) {
	scratch, err := os.MkdirTemp(filepath.Dir(scratchPrefix), filepath.Base(scratchPrefix))
	if err != nil {
		return 0, err
	}
	defer func() {
		err = errors.Join(err, freeLoopDevices(scratch), os.RemoveAll(scratch), removeOrphanedSpares(scratch))
	}()
	if err := os.Chmod(scratch, 0o755); err != nil {
		return 0, err
	}
	if o.Prepare != nil {
		if err := o.Prepare(scratch); err != nil {
			return 0, err
		}
	}
	cmd := again(asInit, unix.CLONE_NEWNS|unix.CLONE_NEWPID|unix.CLONE_NEWNET|unix.CLONE_NEWUTS|unix.CLONE_NEWIPC)
	cmd.Env = append(cmd.Env, "TMPDIR="+scratch, "GOTMPDIR="+scratch, "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	if o.Cgroups {
		cgroups, makeErr := makeCgroups()
		defer func() { err = errors.Join(err, removeCgroups(cgroups)) }()
		if makeErr != nil {
			return 0, makeErr
		}
		cmd.Env = append(cmd.Env, cgroupsVariable+"="+strings.Join(cgroups, "\n"))
	}
	runtime.LockOSThread() // Pdeathsig is tied to the thread
	cmd.SysProcAttr.Pdeathsig = unix.SIGKILL
	if err := runUntilInterrupted(cmd); cmd.ProcessState == nil {
		return 0, err
	}
	return cmd.ProcessState.ExitCode(), nil
}

func again(stage string, namespaces uintptr) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), stageVariable+"="+stage)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: namespaces}
	return cmd
}

// runInit furnishes the namespaces, and reaps orphans until the tests end.
func runInit() (int, error) {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return 0, err
	}
	// With its own /var/lib, even the built-in pool is the sandbox's.
	for dir, fsType := range map[string]string{"/proc": "proc", "/run": "tmpfs", "/var/lib": "tmpfs", "/var/log": "tmpfs"} {
		if err := unix.Mount(fsType, dir, fsType, 0, ""); err != nil {
			return 0, fmt.Errorf("mounting %s: %w", dir, err)
		}
	}
	if err := errors.Join(raiseLoopback(), joinCgroups()); err != nil {
		return 0, err
	}
	// As on a node. No peer of these mounts is outside.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""); err != nil {
		return 0, err
	}
	var namespaces uintptr
	if os.Getenv(cgroupsVariable) != "" {
		namespaces = unix.CLONE_NEWCGROUP
	}
	tests := again(asTests, namespaces)
	if err := tests.Start(); err != nil {
		return 0, err
	}
	for {
		var status unix.WaitStatus
		if pid, err := unix.Wait4(-1, &status, 0, nil); pid == tests.Process.Pid {
			return status.ExitStatus() & 0xff, nil
		} else if err != nil && !errors.Is(err, unix.EINTR) {
			return 0, err
		}
	}
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}

func inCI() bool { return os.Getenv("CI") != "" }

// Need skips the test unless the programs are installed. In CI it fails instead.
func Need(t testing.TB, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil && inCI() {
			t.Fatal(err)
		} else if err != nil {
			t.Skip(err) //nolint:forbidigo // the one place that may skip
		}
	}
}
