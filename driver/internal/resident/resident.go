// Package resident shrinks a process that runs for long.
package resident

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// ReleaseStartUpPages gives back the pages of the executable, by an advice of madvise. Most
// were read once, to register every type in some API; the rest come back as needed.
func ReleaseStartUpPages(advice uintptr) {
	self, _ := os.Executable()
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		var access string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &access); err == nil && !strings.Contains(access, "w") && strings.HasSuffix(line, " "+self+"\n") {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, advice) // only advice
		}
	}
}
