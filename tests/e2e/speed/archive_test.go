//go:build e2e

package speed

import (
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/trees"
	"stowage/tests/sandbox"
)

// gnuTar keeps what an export keeps. It is followed by a sync, since export and import end with one.
const gnuTar = "tar --format=pax --sparse --numeric-owner --acls --xattrs --xattrs-include='*'"

func writeFiles(b *testing.B, dir string, count, size int) {
	trees.Uniform(b, dir, count, size)
	harness.Run(b, "sync", "--file-system", dir)
}

// stopwatch has each contender's times in seconds, and the driver's peak memory.
type stopwatch struct {
	harness.Driver
	times     map[string][]float64
	megabytes float64
}

func (s *stopwatch) time(name string, cmd *exec.Cmd) {
	start := time.Now()
	_, err := harness.Try(cmd)
	require.NoError(s.T, err)
	s.times[name] = append(s.times[name], time.Since(start).Seconds())
}

// stowage asks GNU time for the memory: a child of this process would start with its peak.
func (s *stopwatch) stowage(name string, args ...string) {
	s.time(name, s.Under("/usr/bin/time", "-f%M", "-o", s.Path("peak")).Command(args...))
	kibibytes, err := strconv.Atoi(harness.Run(s.T, "cat", s.Path("peak")))
	require.NoError(s.T, err)
	s.megabytes = max(s.megabytes, float64(kibibytes)*1024/1e6)
}

func (s *stopwatch) shell(name, script string) {
	s.time(name, exec.Command("env", "-C", s.Dir, "sh", "-ec", script))
}

func BenchmarkExportAndImportAgainstGNUTar(b *testing.B) {
	sandbox.Need(b, "/usr/bin/time")
	const rounds, size = 3, "2Gi"
	for _, c := range []struct {
		name        string
		count, size int
	}{{"large", 16, 64 << 20}, {"small", 100_000, 1000}} {
		for _, backend := range []string{"dir", "image", "image-reflinks"} {
			b.Run(c.name+"-"+backend, func(b *testing.B) {
				backend, hasReflinks := strings.CutSuffix(backend, "-reflinks")
				s := stopwatch{Driver: stowage(b, "stowage", backend), times: map[string][]float64{}}
				if hasReflinks {
					s.shell("preparing", "truncate -s 8G disk; mkfs.xfs -q disk; mkdir root; mount -o loop disk root")
					defer s.shell("tidying", "umount root")
				}
				writeFiles(b, s.Mount("m", harness.Named("data", "size", size)), c.count, c.size)
				defer s.Unmount(s.Path("m"))
				forget := func(script string) { s.shell("tidying", script+"; sync --file-system .") }
				for range rounds {
					s.shell("tar -c", gnuTar+" -C m -cf gnu.tar .; sync gnu.tar")
					forget("rm gnu.tar")
					if backend == "image" {
						s.stowage("export-live", "export", "data", "data.tar", "--live")
						forget("rm data.tar")
					}
					s.stowage("export", "export", "data", "data.tar")

					s.Mount("new", harness.Named("new", "size", size))
					s.shell("tar -x", gnuTar+" -C new -xpf data.tar; sync --file-system new")
					s.Unmount(s.Path("new"))
					s.Text("rm", "new")
					forget("true")
					s.stowage("import", "import", "new", "data.tar", "--size", size)
					s.Text("rm", "new")
					forget("rm data.tar")
				}
				for name, times := range s.times {
					if theirs := map[bool]string{true: "tar -c", false: "tar -x"}[name != "import"]; strings.Contains(name, "port") {
						b.Logf("%s: %.2f s and %.2f s, the medians of %.2f and %.2f", name, median(times), median(s.times[theirs]), times, s.times[theirs])
						b.ReportMetric(median(times)/median(s.times[theirs]), name)
					}
				}
				b.ReportMetric(s.megabytes, "MB")
			})
		}
	}
}

func BenchmarkMemoryWithAMillionFiles(b *testing.B) {
	sandbox.Need(b, "/usr/bin/time")
	s := stopwatch{Driver: stowage(b, "stowage", "image"), times: map[string][]float64{}}
	writeFiles(b, s.Mount("m", harness.Named("data", "size", "2Gi", "fsType", "xfs")), 1_000_000, 0)
	s.Unmount(s.Path("m"))
	for _, args := range [][]string{{"export", "data", "data.tar.zst"}, {"import", "new", "data.tar.zst", "--size", "2Gi", "--fs-type", "xfs"}} {
		s.megabytes = 0
		s.stowage(args[0], args...)
		b.ReportMetric(s.megabytes, fmt.Sprint(args[0], "-MB"))
	}
}
