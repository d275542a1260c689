// Package resident reduces the resident memory of a long-running process.
package resident

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// ReleaseStartUpPages applies a madvise advice, such as MADV_PAGEOUT, to the executable's read-only mappings. Most of
// their pages were read only once, to register API types at start-up. The others are faulted back in when needed.
func ReleaseStartUpPages(advice uintptr) {
	self, _ := os.Executable()
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &access); err == nil && !strings.Contains(access, "w") && strings.HasSuffix(line, " "+self+"\n") {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, advice) // a failure only costs memory
		}
	}
}
