//go:build faults

package host

import (
	"fmt"
	"os"
	"time"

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
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
		time.Sleep(10 * time.Millisecond) // the signal may have gone to another thread
	case "panic:" + step:
		fmt.Fprintln(os.Stdout, "stray output")
		fmt.Fprintln(os.Stderr, "stray output")
		panic("injected at " + step)
	}
}
