package harness

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Fault is a failure to inject into one system call.
type Fault string

// The faults. Reads get only the first and the last two.
const (
	IOError  Fault = "EIO"
	NoSpace  Fault = "ENOSPC"
	ReadOnly Fault = "EROFS"
	Short    Fault = "short" // a read or a write does half of what it was asked
	Hang     Fault = "hang"  // it never returns
)

var errnos = map[Fault]unix.Errno{IOError: unix.EIO, NoSpace: unix.ENOSPC, ReadOnly: unix.EROFS}

// fileOf is empty unless a descriptor leads to a file or a device of the node's.
func fileOf(thread int, descriptor uint64) string {
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", thread, descriptor))
	if !strings.HasPrefix(path, "/") || strings.HasPrefix(path, "/sys/fs/cgroup") { // Go's runtime reads the latter
		return ""
	}
	return path
}

// suffers reports whether a fault can befall a call that is beginning.
func (c systemCall) suffers(f Fault, thread int) bool {
	writes, transfers := c.changesSomething(), false
	switch args := c.values[1:]; c.values[0] {
	case unix.SYS_WRITE, unix.SYS_PWRITE64:
		transfers = fileOf(thread, args[0]) != ""
		writes = transfers
	case unix.SYS_READ, unix.SYS_PREAD64:
		transfers = fileOf(thread, args[0]) != ""
	case unix.SYS_FSYNC, unix.SYS_SYNCFS:
		writes = true
	case unix.SYS_OPENAT, unix.SYS_NEWFSTATAT, unix.SYS_FSTAT, unix.SYS_STATX, unix.SYS_STATFS, unix.SYS_READLINKAT,
		unix.SYS_GETDENTS64, unix.SYS_LSEEK, unix.SYS_FLOCK, unix.SYS_IOCTL, unix.SYS_GETXATTR, unix.SYS_OPEN_TREE:
		return f == IOError || writes && f != Short
	}
	switch f {
	case Short:
		return transfers && c.values[3] > 1
	case Hang:
		// Go's runtime does not expect to wait for the start of a process.
		return writes && c.values[0] != unix.SYS_CLONE || transfers && c.values[0] == unix.SYS_PREAD64
	default:
		return writes || transfers && f == IOError
	}
}

// Injection is the outcome of a call with a fault.
type Injection struct {
	// At names the system call that had the fault. It is empty if the call ended first.
	At string

	Succeeded bool
	Output    string
}

// Inject runs a call under ptrace, and injects a fault into the step-th system call that the fault applies to.
func (d Driver) Inject(f Fault, step int, args ...string) (result Injection) {
	d.T.Helper()
	isRunning, victim := false, 0
	status, output := d.trace(args, func(thread int, call systemCall) verdict {
		switch {
		case !call.isEntry():
			if thread == victim {
				victim = 0
				d.require(setResult(thread, -int64(errnos[f])))
				return runFree
			}
		case !isRunning:
			// The worker's first act. Until then only Go's runtime has run.
			isRunning = call.values[0] == unix.SYS_PRCTL && call.values[1] == unix.PR_SET_PDEATHSIG
		case step > 0 && call.suffers(f, thread):
			if step--; step == 0 {
				result.At = fmt.Sprintf("system call %d %s", call.values[0], describeTarget(thread, call))
				switch f {
				case Short:
					d.require(setLength(thread, call.values[3]/2))
					return runFree
				case Hang:
					return stayStopped
				default:
					victim = thread
					d.require(skipCall(thread))
				}
			}
		}
		return goOn
	})
	if status.Signaled() || status.ExitStatus() > 1 {
		d.T.Errorf("%q crashed after %s at %s: %s", args, f, result.At, output)
	}
	result.Succeeded, result.Output = status.ExitStatus() == 0, string(output)
	return result
}

func (d Driver) require(err error) {
	if err != nil {
		d.T.Errorf("injecting a fault: %v", err)
	}
}

// describeTarget is for the log of a test that fails: the path that is among a call's first arguments, if any.
func describeTarget(thread int, call systemCall) string {
	for _, argument := range call.values[1:3] {
		text := make([]byte, 256)
		if n, _ := unix.PtracePeekData(thread, uintptr(argument), text); n > 0 && text[0] == '/' {
			return unix.ByteSliceToString(text)
		}
	}
	return fileOf(thread, call.values[1])
}
