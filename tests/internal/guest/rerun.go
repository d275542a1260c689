package guest

import (
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const insideVariable = "STOWAGE_TEST_IN_GUEST"

// furnish gives the tests what a node has. /tmp is a disk, since direct I/O and reservations differ in memory.
// With programs at fixed addresses, qemu need not translate their code again for each run.
const furnish = `set +x; echo 0 >/proc/sys/kernel/randomize_va_space
	mount /dev/vda /tmp; chmod 1777 /tmp; mount --make-rshared /
	ln -s /proc/self/fd /dev/fd; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr; mkdir -p /dev/shm /run/lock
`

// Options describes the guest of [Rerun].
type Options struct {
	// Modules are loaded at boot, besides those for ext4 and loop devices.
	Modules []string

	// Disks are the sizes of blank disks, such as "2G". The first is /dev/vdb.
	Disks []string

	// Setup is a shell script that runs in the guest before the test.
	Setup string

	// Env has NAME=VALUE for what the test must know of the host, such as a server's port.
	Env []string

	QemuFlags []string
}

// Inside reports whether this process is a test that [Rerun] has started.
func Inside() bool { return os.Getenv(insideVariable) != "" }

// Rerun runs the calling test again in a new guest, and requires it to pass there:
//
//	if !guest.Inside() {
//		guest.Rerun(t, guest.Options{Modules: []string{"nfsv4"}})
//		return
//	}
//
// The flag -skip, and the levels of -run below the test's own, apply in the guest. The
// harness works there, but only /tmp, /run, /var/lib and /var/log are writable, and testdata is out of reach.
func Rerun(t *testing.T, o Options) {
	t.Helper()
	dir := sandbox.Dir(t)
	// Go builds a test in /tmp, which the guest covers with its own.
	program, scratch := filepath.Join(dir, "test"), filepath.Join(dir, "scratch")
	harness.Run(t, "cp", fmt.Sprint("/proc/", os.Getpid(), "/exe"), program)
	harness.Run(t, "mkfs.ext4", "-q", "-E", "assume_storage_prezeroed=1", scratch, "8G")
	drives := drive(scratch)
	for n, size := range o.Disks {
		disk := filepath.Join(dir, fmt.Sprint("disk", n))
		harness.Run(t, "truncate", "--size", size, disk)
		drives = append(drives, drive(disk)...)
	}

	argv := slices.Concat([]string{"env", insideVariable + "=1"}, inheritedEnv(), o.Env,
		[]string{program, "-test.v", "-test.run=" + runPattern(t.Name()), "-test.skip=" + flag.Lookup("test.skip").Value.String()})
	qemu := Command(t, furnish+o.Setup+"\n"+shellWords(argv), append([]string{"virtio_blk"}, o.Modules...), append(drives, o.QemuFlags...)...)
	var console strings.Builder
	qemu.Stdout = io.MultiWriter(&console, t.Output())
	qemu.Stderr = qemu.Stdout
	require.NoError(t, qemu.Run())
	// A test binary also succeeds if its pattern matches nothing, or the test is skipped.
	if !strings.Contains(console.String(), passed) || !strings.Contains(console.String(), "--- PASS: "+t.Name()+" (") {
		t.Fatal("the test did not pass in the guest")
	}
}

// drive skips the host's syncs, since the disk does not outlast the test.
func drive(file string) []string {
	return []string{"-drive", "if=virtio,format=raw,cache=unsafe,discard=unmap,file=" + file}
}

// inheritedEnv includes the sandbox's stage, so that TestMain goes straight to the tests: the guest is their sandbox.
func inheritedEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return name != "CI" && !strings.HasPrefix(name, "STOWAGE_TEST_") || name == "STOWAGE_TEST_LOGS"
	})
}

// runPattern matches one test, and those of its subtests that this run has asked for.
func runPattern(test string) string {
	var levels []string
	for name := range strings.SplitSeq(test, "/") {
		levels = append(levels, "^"+regexp.QuoteMeta(name)+"$")
	}
	asked := strings.Split(flag.Lookup("test.run").Value.String(), "/")
	return strings.Join(append(levels, asked[min(len(levels), len(asked)):]...), "/")
}

func shellWords(argv []string) (line string) {
	for _, word := range argv {
		line += "'" + strings.ReplaceAll(word, "'", `'\''`) + "' "
	}
	return line
}
