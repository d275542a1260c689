package harness

import (
	"errors"
	"io"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

// systemCall is struct ptrace_syscall_info. On entry, values are the number and
// then the arguments. On exit, they are the result and whether it is an error.
type systemCall struct {
	op     uint8
	_      [23]byte
	values [8]uint64
}

func (c systemCall) isEntry() bool { return c.op == unix.PTRACE_SYSCALL_INFO_ENTRY }

// changesSomething is true of a call whose effect outlasts the process.
func (c systemCall) changesSomething() bool {
	const mapFile = 0xc020660b
	switch args := c.values[1:]; c.values[0] {
	case unix.SYS_MKDIRAT, unix.SYS_UNLINKAT, unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2, unix.SYS_SYMLINKAT,
		unix.SYS_FCHMOD, unix.SYS_FCHMODAT, unix.SYS_FCHOWNAT, unix.SYS_SETXATTR, unix.SYS_QUOTACTL_FD,
		unix.SYS_FALLOCATE, unix.SYS_FTRUNCATE, unix.SYS_TRUNCATE, unix.SYS_MOUNT, unix.SYS_UMOUNT2:
		return true
	case unix.SYS_IOCTL:
		return args[1] != unix.LOOP_GET_STATUS64 && args[1] != mapFile
	case unix.SYS_OPENAT:
		return args[2]&(unix.O_CREAT|unix.O_APPEND) == unix.O_CREAT // but for the log
	case unix.SYS_CLONE:
		return args[0]&unix.CLONE_THREAD == 0
	}
	return false
}

// KillAfter runs a call under ptrace, and kills it as soon as it has made the given number of changes. A change is one
// to a file, a mount or a device, or the start of a tool, which then keeps running. It reports false if the call ended
// first. It may be used from any goroutine.
func (d Driver) KillAfter(changes int, args ...string) (killed bool) {
	d.T.Helper()
	return d.InjectKill(changes, args...).At != ""
}

// InjectKill is KillAfter for a test that needs the reply of a call that ended first.
func (d Driver) InjectKill(changes int, args ...string) (result Injection) {
	d.T.Helper()
	isChanging := map[int]bool{}
	status, output := d.trace(args, func(thread int, call systemCall) verdict {
		if !call.isEntry() && isChanging[thread] && int64(call.values[0]) >= 0 {
			if changes--; changes == 0 {
				_ = unix.Kill(thread, unix.SIGKILL)
			}
		}
		isChanging[thread] = call.isEntry() && call.changesSomething()
		return goOn
	})
	if status.Signaled() {
		result.At = status.Signal().String()
	}
	result.Succeeded, result.Output = status.ExitStatus() == 0, string(output)
	return result
}

// verdict is what becomes of a thread that has stopped at a system call.
type verdict int

const (
	goOn        verdict = iota
	stayStopped         // for good
	runFree             // no thread stops at a system call again
)

// trace runs a call, and shows atCall each system call of the driver's supervisor and
// worker, as it begins and as it ends.
func (d Driver) trace(args []string, atCall func(thread int, call systemCall) verdict) (status unix.WaitStatus, output []byte) {
	d.T.Helper()
	runtime.LockOSThread() // only the thread that started it may trace it
	defer runtime.UnlockOSThread()
	said, streams, err := os.Pipe()
	if !assert.NoError(d.T, err) {
		return status, nil
	}
	defer said.Close()
	cmd := d.Command(args...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = streams, streams, &syscall.SysProcAttr{Ptrace: true, Setpgid: true}
	if err = errors.Join(cmd.Start(), streams.Close()); err == nil {
		status, err = follow(cmd.Process.Pid, atCall)
		output, _ = io.ReadAll(said)
		err = errors.Join(err, cmd.Process.Release())
	}
	assert.NoError(d.T, err, "tracing %q", args)
	return status, output
}

// follow returns the first process's status, once it and its worker have ended. Tools, which start with vfork, are not traced.
func follow(pid int, atCall func(int, systemCall) verdict) (result unix.WaitStatus, _ error) {
	const atSystemCall = unix.SIGTRAP | 0x80
	// The first thread that Go's runtime starts is its monitor, which only polls. To stop it at every poll would cost more than all else.
	monitor, isFree := 0, false
	for {
		var status unix.WaitStatus
		thread, err := unix.Wait4(-pid, &status, unix.WALL|unix.WNOTHREAD, nil)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case errors.Is(err, unix.ECHILD):
			return result, nil
		case err != nil:
			return result, err
		case !status.Stopped():
			if thread == pid {
				result = status
			}
			continue
		}
		// Each request fails if the thread has just been ended, and then there is nothing to do.
		signal := status.StopSignal()
		if monitor == 0 && status.TrapCause() == unix.PTRACE_EVENT_CLONE {
			started, _ := unix.PtraceGetEventMsg(thread)
			monitor = int(started)
		}
		switch signal {
		case unix.SIGTRAP, unix.SIGSTOP: // the program, its worker or a thread has begun
			signal = 0
			_ = unix.PtraceSetOptions(thread, unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_TRACECLONE|unix.PTRACE_O_TRACEFORK|unix.PTRACE_O_EXITKILL)
		case atSystemCall:
			signal = 0
			var call systemCall
			_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GET_SYSCALL_INFO, uintptr(thread), unsafe.Sizeof(call), uintptr(unsafe.Pointer(&call)), 0, 0)
			v := atCall(thread, call)
			if isFree = isFree || v == runFree; v == stayStopped {
				continue
			}
		default:
		}
		resume := unix.PtraceSyscall
		if isFree || thread == monitor {
			resume = unix.PtraceCont
		}
		_ = resume(thread, int(signal))
	}
}
