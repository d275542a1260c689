//go:build faults

package host

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Checkpoint injects the fault that STOWAGE_FAULT names as ACTION:STEP.
func Checkpoint(step string) {
	switch os.Getenv("STOWAGE_FAULT") {
	case "kill:" + step:
		_ = unix.Kill(os.Getpid(), unix.SIGKILL)
		fallthrough
	case "hang:" + step:
		for {
			_ = unix.Pause()
		}
	case "stop:" + step:
		// Signal this thread. If another thread took the signal, this one would run on for a moment.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		_ = unix.Tgkill(os.Getpid(), unix.Gettid(), unix.SIGSTOP)
	case "panic:" + step:
		fmt.Fprintln(os.Stdout, "stray output")
		fmt.Fprintln(os.Stderr, "stray output")
		panic("injected at " + step)
	}
}
