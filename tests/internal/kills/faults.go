package kills

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

// faultStrides are the distances between the steps that get each fault, unless soaking. The seed chooses the first.
var faultStrides = map[harness.Fault]int{harness.IOError: 17, harness.NoSpace: 11, harness.ReadOnly: 11, harness.Short: 13, harness.Hang: 59}

// toolFaults are shell scripts that stand in for one run of a tool.
var toolFaults = map[string]string{
	"fails":        "echo 'Input/output error' >&2; exit 8",
	"fails late":   `$REAL "$@"; exit 8`,
	"is killed":    `$REAL "$@" & kill -9 $! $$`,
	"hangs":        "/bin/sleep $HANG; exit 8",
	"does nothing": "exit 0",
}

// Inject is like Run, but injects faults instead of kills. At each step of each call, each kind of system call and each
// tool is made to fail, hang or stop short. The call must end, a reported success must be true, a retry must succeed,
// and after gc no data may be lost and nothing left over.
func Inject(t *testing.T, s Subject) {
	var cases atomic.Int64
	t.Cleanup(func() { t.Logf("%d cases", cases.Load()) })
	chosen, _ := s.choose()
	for n, c := range chosen {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			i := injector{Subject: s, call: c, d: s.newDriver(t, "fault-"+c.name), turn: n + harness.RandomSeed()}
			if s.Sample == 0 || s.SystemCalls {
				i.spoilSystemCalls()
			}
			i.spoilTools()
			cases.Add(int64(i.cases))
		})
	}
}

type injector struct {
	Subject
	call
	d           harness.Driver
	turn, cases int
}

// impatient returns the driver with a deadline that a step which hangs soon uses up.
func (i *injector) impatient() harness.Driver {
	timeout := map[bool]int{true: 1, false: 10}[i.Sample == 0]
	text := fmt.Sprintf("name: %s\ntimeout: %ds\n%s", i.d.Pool, timeout, i.Pool)
	// A tool that repairs a filesystem is left to finish, so one that hangs does so only until after the call.
	return i.d.With("STOWAGE_POOL="+i.d.WriteFile("impatient.yaml", text), fmt.Sprint("HANG=", timeout+4))
}

func (i *injector) spoilSystemCalls() {
	for fault, stride := range faultStrides {
		d := i.d
		if fault == harness.Hang && i.isLong {
			continue
		} else if fault == harness.Hang {
			d = i.impatient()
		}
		if stride *= i.thinning(); harness.Soaking() {
			stride = 1
		} else if i.Sample > 0 {
			stride *= sampleStride
		}
		for step := 1 + i.turn*5%stride; i.try(fmt.Sprint(fault, " at step ", step), func(args []string) harness.Injection { return d.Inject(fault, step, args...) }); {
			step += stride
		}
	}
}

// spoilTools numbers the runs of all tools together, since a call runs one at a time.
func (i *injector) spoilTools() {
	for name, script := range toolFaults {
		if name == "does nothing" && i.Sample > 0 {
			continue // only the storage's own tools could tell
		}
		d, stride := i.d, 1
		if name == "hangs" {
			d = i.impatient()
		}
		if i.Sample > 0 && !harness.Soaking() {
			stride = 4 * sampleStride
		}
		spoiled := func(run int) func([]string) harness.Injection {
			return func(args []string) harness.Injection {
				runs, hit := d.WriteFile("runs", ""), d.WriteFile("hit", "")
				for _, tool := range i.Tools {
					d = d.WithTool(tool, fmt.Sprintf(`echo >>%s; [ $(/usr/bin/wc -l <%[1]s) = %d ] || exec $REAL "$@"; echo "$0 $*" >%s; %s`, runs, run, hit, script))
				}
				output, err := d.Command(args...).CombinedOutput()
				at, _ := os.ReadFile(hit)
				return harness.Injection{At: string(at), Succeeded: err == nil, Output: string(output)}
			}
		}
		for run := 1 + (i.turn+len(name))%stride; len(i.Tools) > 0 && i.try(fmt.Sprint("tool ", run, " ", name), spoiled(run)); {
			run += stride
		}
	}
}

// try reports false once the fault is past the call's last step.
func (i *injector) try(fault string, run func(args []string) harness.Injection) (wasInjected bool) {
	d, args := i.d, i.prepare(i.d)
	outcome := run(args)
	d.T.Logf("%s, in %s: %s", fault, outcome.At, outcome.Output)
	if strings.HasPrefix(outcome.Output, "{") {
		require.True(d.T, json.Valid([]byte(outcome.Output)), "the reply is one JSON value")
		require.NotContains(d.T, outcome.Output, "a bug in Stowage")
	}
	if outcome.Succeeded && i.usesDir {
		require.Equal(d.T, strings.HasPrefix(args[0], "mount"), isMounted(d), "it has said that it succeeded")
	}
	isRepeated := !outcome.Succeeded && (i.turn+i.cases)%2 == 0
	if isRepeated {
		i.repeat(d, args)
	}
	d.Text("gc")
	i.requireWhole(d, i.call, outcome.Succeeded || isRepeated)
	if outcome.At != "" {
		i.cases++
	}
	return outcome.At != ""
}
