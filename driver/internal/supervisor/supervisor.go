// Package supervisor lets a call end even if one of its system calls never returns.
//
// A process cannot exit while one of its threads waits for a frozen filesystem or a dead disk, and its caller would
// wait too. So the process that the caller starts, the supervisor, forks a worker that runs the program. The supervisor
// then does only this:
//
//   - It forwards SIGINT and SIGTERM to the worker.
//   - When the worker exits or is killed, so does the supervisor.
//   - If the worker has called [Report] and has not exited a moment later, the supervisor exits with the reported
//     status, and leaves the worker behind.
//
// The supervisor is written in assembly, because a process can fork only before Go's runtime has started, and executing
// the program a second time would make a mount 50% slower. The Makefile makes it the program's entry point. In a
// program that is linked without that, this package does nothing.
package supervisor

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// The assembly reads these through go_asm.h.
//
//nolint:unused // the linter does not read assembly
const (
	succeeded = unix.SIGUSR1
	failed    = unix.SIGUSR2
	exited    = unix.SIGCHLD
	killed    = unix.SIGKILL

	// awaited is the set of signals that the supervisor blocks, and receives one at a time with sigtimedwait.
	awaited = 1<<(unix.SIGINT-1) | 1<<(unix.SIGTERM-1) | 1<<(succeeded-1) | 1<<(failed-1) | 1<<(exited-1)

	// exitTimeout is how long a worker may take to exit after Report, in nanoseconds.
	exitTimeout = 100_000_000

	block, setMask = unix.SIG_BLOCK, unix.SIG_SETMASK
	noHang         = unix.WNOHANG
	timedOut       = unix.EAGAIN

	sysSigaction, sysSigprocmask, sysSigtimedwait = unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGTIMEDWAIT
	sysGetpid, sysClone, sysKill                  = unix.SYS_GETPID, unix.SYS_CLONE, unix.SYS_KILL
	sysWait4, sysExit                             = unix.SYS_WAIT4, unix.SYS_EXIT_GROUP
)

// pid is the supervisor's process ID, or zero if there is no supervisor. The assembly sets it.
var pid int

// DieTogether makes the worker end when its supervisor is killed, as if the two were one process.
func DieTogether() {
	if pid == 0 {
		return
	}
	_ = unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(killed), 0, 0, 0) // it fails only for a signal that does not exist
	if os.Getppid() != pid {
		os.Exit(1)
	}
}

// Report tells the supervisor the status, 0 or 1, with which the worker is about to exit. It closes the standard
// streams, because the caller waits for their end.
func Report(status int) {
	if pid == 0 || os.Getppid() != pid {
		return
	}
	for _, stream := range []int{unix.Stdin, unix.Stdout, unix.Stderr} {
		_ = unix.Close(stream)
	}
	_ = unix.Kill(pid, map[bool]syscall.Signal{true: succeeded, false: failed}[status == 0])
}
