package harness

import (
	"errors"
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

// KillAfter traces a call, and kills it as soon as it has made so many changes:
// to a file, a mount or a device, or by starting a tool, which then runs on.
// It reports false if the call ended first. It may be used from any goroutine.
func (d Driver) KillAfter(changes int, args ...string) (killed bool) {
	d.T.Helper()
	runtime.LockOSThread() // only the thread that started it may trace it
	defer runtime.UnlockOSThread()
	cmd := d.Command(args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Ptrace: true, Setpgid: true}
	err := cmd.Start()
	if err == nil {
		killed, err = trace(cmd.Process, changes)
		err = errors.Join(err, cmd.Process.Release())
	}
	assert.NoError(d.T, err, "tracing %q", args)
	return killed
}

func trace(process *os.Process, changes int) (killed bool, err error) {
	const atSystemCall = unix.SIGTRAP | 0x80
	isChanging := map[int]bool{}
	for {
		var status unix.WaitStatus
		thread, err := unix.Wait4(-process.Pid, &status, unix.WALL, nil)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return false, err
		case !status.Stopped() && thread == process.Pid:
			return status.Signaled(), nil
		case !status.Stopped():
			continue
		}
		// Each request fails if the thread has just been ended, and then there is nothing to do.
		signal := status.StopSignal()
		switch signal {
		case unix.SIGTRAP, unix.SIGSTOP: // the program or a thread has begun
			signal = 0
			_ = unix.PtraceSetOptions(thread, unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_TRACECLONE|unix.PTRACE_O_EXITKILL)
		case atSystemCall:
			signal = 0
			var call systemCall
			_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GET_SYSCALL_INFO, uintptr(thread), unsafe.Sizeof(call), uintptr(unsafe.Pointer(&call)), 0, 0)
			if call.op == unix.PTRACE_SYSCALL_INFO_EXIT && isChanging[thread] && int64(call.values[0]) >= 0 {
				if changes--; changes == 0 {
					_ = process.Kill()
				}
			}
			isChanging[thread] = call.op == unix.PTRACE_SYSCALL_INFO_ENTRY && call.changesSomething()
		default:
		}
		_ = unix.PtraceSyscall(thread, int(signal))
	}
}
