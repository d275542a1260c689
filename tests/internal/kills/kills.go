// Package kills is the test that a backend survives SIGKILL at every step of
// every call that changes something.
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

	// RequireTidy, if set, looks for leaks in the storage once only the volume "data" is left.
	RequireTidy func(harness.Driver)
}

// Ability is something that not every backend can do.
type Ability string

// The abilities.
const (
	Devices Ability = "devices"
	Copies  Ability = "copies"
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

// Run gives each call a pool of its own.
func Run(t *testing.T, s Subject) {
	chosen := slices.DeleteFunc(calls(), func(c call) bool { return c.needs != "" && !slices.Contains(s.Has, c.needs) })
	stride := 1
	if s.Sample > 0 && !harness.Soaking() {
		rand.New(rand.NewPCG(uint64(harness.RandomSeed()), 0)).Shuffle(len(chosen), reflect.Swapper(chosen))
		chosen, stride = chosen[:s.Sample], sampleStride
	}
	for _, c := range chosen {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			d := harness.NewNamedDriver(t, "kill-"+c.name, s.Pool)
			d.Argv = []string{harness.Program("stowage-lite")}
			d.Seed()
			rounds := 0
			for step := 1; s.survives(d, c, step, s.recoveries(c, rounds)); step += stride {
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
			if output, err := d.Command(args...).CombinedOutput(); err != nil {
				require.NotEmpty(d.T, c.refusal, "%s", output)
				require.Contains(d.T, string(output), c.refusal)
			}
		case unmount:
			d.Unmount(d.Path("m"))
		case gc:
			d.Text("gc")
		}
		if r != gc && c.usesDir {
			removeUnheldLocks(d)
		}
		if len(sandbox.Mounts(d.T, d.Path("m"))) > 0 {
			require.Equal(d.T, c.content, d.Read(d.Path("m")))
			d.Unmount(d.Path("m"))
		}
		if c.undo != nil {
			c.undo(d, r == retry || !killed)
		}
		d.RequireNoLeftovers()
		if s.RequireTidy != nil {
			s.RequireTidy(d)
		}
		require.Equal(d.T, []string{"data"}, d.Names())
		d.RequireSeed()
		if !killed {
			break
		}
	}
	return killed
}

// removeUnheldLocks excuses the one thing that only gc finds: the empty directory
// on which a call had its lock, if that was all that it had left to remove.
func removeUnheldLocks(d harness.Driver) {
	dirs, _ := filepath.Glob(d.PoolPath("records", "*"))
	for _, dir := range dirs {
		_ = os.Remove(dir) // fails unless it is empty
	}
}
