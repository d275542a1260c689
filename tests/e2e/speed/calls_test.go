//go:build e2e

// Package speed has the driver's benchmarks. Each runs its contenders in turn,
// round after round, and reports the ratio of their medians.
package speed

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "bench-programs")})
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// race returns each contender's median time in milliseconds.
func race(rounds int, contenders ...func()) (medians []float64) {
	times := make([][]float64, len(contenders))
	for range rounds {
		for i, contender := range contenders {
			start := time.Now()
			contender()
			times[i] = append(times[i], time.Since(start).Seconds()*1000)
		}
	}
	for _, t := range times {
		medians = append(medians, median(t))
	}
	return medians
}

// calls checks only exit statuses, so that little but the driver is timed.
func calls(d harness.Driver, argvs ...[]string) func() {
	return func() {
		for _, args := range argvs {
			require.NoError(d.T, d.Command(args...).Run(), args)
		}
	}
}

func stowage(b *testing.B, program, backend string) harness.Driver {
	d := harness.NewDriver(b, "backend: "+backend+"\n"+map[string]string{"image": "settings: {keepFree: 0}"}[backend])
	d.Argv = []string{harness.Program(program)}
	return d
}

// installed returns a build as the kubelet runs it: from a plugin directory, with its pool beside it.
func installed(b *testing.B, program, backend string) harness.Driver {
	d := stowage(b, program, backend)
	d.Text("install", "--plugin-dir", d.Path("plugins"))
	d.Argv, d.Env = []string{d.Path("plugins/stowage~local/local")}, nil
	harness.Run(b, "install", harness.Program(program), d.Argv[0]) // the full build has installed the lite one
	return d
}

func shell(b *testing.B, backend string) harness.Driver {
	sandbox.Need(b, "jq")
	script, err := filepath.Abs("shell-driver")
	require.NoError(b, err)
	dir := sandbox.Dir(b)
	require.NoError(b, os.Mkdir(dir+"/m", 0o755))
	return harness.Driver{T: b, Dir: dir, Argv: []string{script}, Env: []string{"PATH=/usr/sbin:/usr/bin", "ROOT=" + dir, "KIND=" + backend}}
}

func volume(name string, bytes int) string {
	return harness.Options{"kubernetes.io/pvOrVolumeName": name, "requestBytes": strconv.Itoa(bytes)}.JSON()
}

var (
	data      = volume("data", 1<<30)
	provision = []string{"provision", data}
	mount     = []string{"mount", "m", data}
	unmount   = []string{"unmount", "m"}
	remove    = []string{"delete", data}
	gc        = []string{"gc"}
)

func BenchmarkInit(b *testing.B) {
	sandbox.Need(b, "time")
	lite, full := installed(b, "stowage-lite", "image"), installed(b, "stowage", "image")
	empty := harness.Driver{T: b, Argv: []string{harness.Program("empty")}}
	ms := race(500, calls(lite, []string{"init"}), calls(empty, nil), calls(full, []string{"init"}))
	b.ReportMetric(ms[0], "lite-ms")
	b.ReportMetric(ms[1], "empty-ms")
	b.ReportMetric(ms[0]/ms[1], "times-empty")
	b.ReportMetric(ms[2], "full-ms")
	b.ReportMetric(ms[2]/ms[0], "full-times-lite")

	info, err := os.Stat(lite.Argv[0])
	require.NoError(b, err)
	b.ReportMetric(float64(info.Size())/1e6, "file-MB")
	words := strings.Fields(lite.Under("/usr/bin/time", "-f", "%M").Text("init"))
	kibibytes, err := strconv.ParseFloat(words[len(words)-1], 64)
	require.NoError(b, err)
	b.ReportMetric(kibibytes*1024/1e6, "resident-MB")
}

func BenchmarkAgainstTheShellDriver(b *testing.B) {
	used, remount := [][]string{provision, mount, unmount}, [][]string{mount, unmount}
	for _, c := range []struct {
		name, program, backend string

		// before runs once. between runs untimed after each round, and only for Stowage.
		before, timed, between [][]string
	}{
		{"dir mount and unmount", "stowage-lite", "dir", used, remount, nil},
		{"image mount and unmount", "stowage-lite", "image", used, remount, nil},
		{"image mount and unmount with no spare", "stowage-lite", "image", used, remount, [][]string{gc}},
		{"image provision and delete", "stowage-lite", "image", nil, [][]string{provision, remove}, nil},
		{"full build, image cycle", "stowage", "image", nil, [][]string{provision, mount, unmount, remove}, nil},
	} {
		b.Run(c.name, func(b *testing.B) {
			ours, theirs := installed(b, c.program, c.backend), shell(b, c.backend)
			calls(ours, c.before...)()
			calls(theirs, c.before...)()
			ms := race(60, calls(ours, c.timed...), calls(theirs, c.timed...), calls(ours, c.between...))
			b.ReportMetric(ms[0], "stowage-ms")
			b.ReportMetric(ms[1], "shell-ms")
			b.ReportMetric(ms[1]/ms[0], "times-faster")
		})
	}
}

// Each verb is timed by itself.
func BenchmarkAgainstTheReleasedDriver(b *testing.B) {
	verbs := [][]string{provision, mount, unmount, remove}
	for _, program := range []string{"stowage-lite", "stowage"} {
		for _, backend := range []string{"dir", "image"} {
			b.Run(program+" "+backend, func(b *testing.B) {
				var contenders []func()
				for _, build := range []string{program, "released-" + program} {
					d := installed(b, build, backend)
					// The first mount also prepares the volume, so the second is the usual one.
					for _, args := range [][]string{provision, mount, unmount, mount, unmount, remove} {
						contenders = append(contenders, calls(d, args))
					}
				}
				ms := race(50, contenders...)
				now, released := ms[:len(ms)/2], ms[len(ms)/2:]
				for i, at := range []int{0, 3, 4, 5} {
					b.ReportMetric(now[at], verbs[i][0]+"-ms")
					b.ReportMetric(now[at]/released[at], verbs[i][0]+"-times-released")
				}
				b.ReportMetric(now[1]/released[1], "first-mount-times-released")
			})
		}
	}
}

// each returns a verb's arguments for the small volumes numbered from first up to end.
func each(verb string, first, end int) (argvs [][]string) {
	for n := first; n < end; n++ {
		dir, options := fmt.Sprint("m", n), volume(fmt.Sprint("v", n), 2<<20)
		argvs = append(argvs, map[string][]string{"provision": {verb, options}, "mount": {verb, dir, options}, "unmount": {verb, dir}}[verb])
	}
	return argvs
}

// The node is crowded and cleared in turn, since mounts and devices belong to the whole of it.
func BenchmarkMountOnACrowdedNode(b *testing.B) {
	quiet, crowded := installed(b, "stowage-lite", "image"), installed(b, "stowage-lite", "image")
	calls(quiet, each("provision", 0, 10)...)()
	calls(crowded, each("provision", 0, 1000)...)()
	timeMounts := func(d harness.Driver, mounts int) float64 {
		calls(d, each("mount", 1, mounts)...)()
		calls(d, gc)() // leaves room for the timed volume's spare
		defer d.AtOnce(each("unmount", 1, mounts)...)
		return race(40, calls(d, each("mount", 0, 1)...), calls(d, each("unmount", 0, 1)...))[0]
	}
	var few, many []float64
	for range 3 {
		few, many = append(few, timeMounts(quiet, 10)), append(many, timeMounts(crowded, 250))
	}
	b.ReportMetric(median(few), "few-ms")
	b.ReportMetric(median(many), "many-ms")
	b.ReportMetric(median(many)/median(few), "times-few")
}

func BenchmarkMountsAtOnce(b *testing.B) {
	const count = 110
	d := installed(b, "stowage-lite", "image")
	atOnce := func(verb string) func() {
		return func() { require.Equal(b, map[string]int{"": count}, d.AtOnce(each(verb, 0, count)...)) }
	}
	race(1, atOnce("provision"), atOnce("mount"), atOnce("unmount"))
	ms := race(3, atOnce("mount"), atOnce("unmount"), calls(d, each("mount", 0, count)...), atOnce("unmount"))
	b.ReportMetric(ms[0], "at-once-ms")
	b.ReportMetric(ms[2], "serial-ms")
	b.ReportMetric(ms[0]/ms[2], "times-serial")
}
