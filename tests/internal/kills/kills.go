// Package kills tests that a backend survives SIGKILL, or a failure of the kernel or of a tool, at every step of every
// call that changes something.
package kills

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// Subject is a backend to test.
type Subject struct {
	// Pool is a pool.yaml without its name. It allows inline volumes.
	Pool string

	// Has lists the abilities that some calls need.
	Has []Ability

	// Sample is for slow backends. Unless soaking, it is how many calls are tried, and
	// only some of their steps are. The seed chooses them.
	Sample int

	// Tools are those that Inject spoils.
	Tools []string

	// SystemCalls has Inject spoil system calls though Sample is set. It is for a backend that does its work without tools.
	SystemCalls bool

	// RequireTidy, if set, looks for leaks in the storage once only the volume "data" is left.
	RequireTidy func(harness.Driver)
}

// Ability is a feature that not every backend has.
type Ability string

// The abilities.
const (
	Devices Ability = "devices"
	Copies  Ability = "copies"

	// Rollbacks is for a backend that is quick enough at them. On Ceph one runs some sixty tools, so it has a test of its own.
	Rollbacks Ability = "rollbacks"

	// Images is for a backend whose volumes are files that a test can damage.
	Images Ability = "images"
)

// recovery is what follows a kill.
type recovery string

const (
	retry   recovery = "retry"
	unmount recovery = "unmount"
	gc      recovery = "gc"
)

// sampleStride is the distance between the steps of a sample.
const sampleStride = 4

// choose returns the calls to try, and the distance between their steps.
func (s Subject) choose() (chosen []call, stride int) {
	chosen = slices.DeleteFunc(append(calls(), blockCalls()...), func(c call) bool {
		return c.needs != "" && !slices.Contains(s.Has, c.needs) || c.isBlock && !slices.Contains(s.Has, Devices)
	})
	if s.Sample > 0 && !harness.Soaking() {
		rand.New(rand.NewPCG(uint64(harness.RandomSeed()), 0)).Shuffle(len(chosen), reflect.Swapper(chosen))
		return chosen[:min(s.Sample, len(chosen))], sampleStride
	}
	return chosen, 1
}

func (s Subject) newDriver(t *testing.T, pool string) harness.Driver {
	d := harness.NewNamedDriver(t, pool, s.Pool)
	d.Argv = []string{harness.Program("stowage-lite")}
	d.Seed()
	return d
}

// Run kills each kind of call at each of its steps. Every kind of call gets its own pool.
func Run(t *testing.T, s Subject) {
	chosen, stride := s.choose()
	for _, c := range chosen {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			d := s.newDriver(t, "kill-"+c.name)
			rounds, stride := 0, max(stride, c.thinning())
			for step := 1 + harness.RandomSeed()%c.thinning(); s.survives(d, c, step, s.recoveries(c, rounds)); step += stride {
				rounds++
			}
			require.Positive(t, rounds, "the call was never killed")
			t.Logf("killed at %d steps", rounds)
		})
	}
}

// recoveries gives a step one, in turn. Only a fast backend's soak has time for them all.
func (s Subject) recoveries(c call, round int) []recovery {
	all := []recovery{retry, gc}
	if c.usesDir {
		all = append(all, unmount)
	}
	if harness.Soaking() && s.Sample == 0 {
		return all
	}
	return all[(round+harness.RandomSeed())%len(all):][:1]
}

// survives reports false once the step is past the call's last.
func (s Subject) survives(d harness.Driver, c call, step int, recoveries []recovery) (killed bool) {
	for _, r := range recoveries {
		args := c.prepare(d)
		killed = d.KillAfter(step, args...)
		d.T.Logf("step %d, then %s", step, r)
		switch r {
		case retry:
			c.repeat(d, args)
		case unmount:
			d.Unmount(d.Path("m"))
		case gc:
			d.Text("gc")
		}
		if r != gc && c.usesDir {
			removeUnheldLocks(d)
		}
		s.requireWhole(d, c, r == retry || !killed)
		if !killed {
			break
		}
	}
	return killed
}

func (c call) repeat(d harness.Driver, args []string) {
	if output, err := d.Command(args...).CombinedOutput(); err != nil {
		require.NotEmpty(d.T, c.refusal, "%s", output)
		require.Contains(d.T, string(output), c.refusal)
	}
}

func isMounted(d harness.Driver) bool { return len(sandbox.Mounts(d.T, d.Path("m"))) > 0 }

// requireWhole undoes a call, and checks that no data is lost and nothing has leaked.
func (s Subject) requireWhole(d harness.Driver, c call, finished bool) {
	if isMounted(d) {
		read := d.Read
		if c.isBlock {
			read = d.ReadDevice
		}
		require.Equal(d.T, c.content, read(d.Path("m")))
		d.Unmount(d.Path("m"))
	}
	if c.undo != nil {
		c.undo(d, finished)
	}
	d.RequireNoLeftovers()
	if s.RequireTidy != nil {
		s.RequireTidy(d)
	}
	require.Equal(d.T, []string{"data"}, d.Names())
	d.RequireSeed()
}

// removeUnheldLocks excuses the one thing that only gc finds: the empty directory
// on which a call had its lock, if that was all that it had left to remove.
func removeUnheldLocks(d harness.Driver) {
	dirs, _ := filepath.Glob(d.PoolPath("records", "*"))
	for _, dir := range dirs {
		_ = os.Remove(dir) // fails unless it is empty
	}
}
