//go:build e2e

// Package model makes random calls of the built programs on two nodes, kills some and
// injects faults into others, and checks every reply and all data against a model.
//
// An episode starts two nodes with empty pools, and runs batches of concurrent operations.
// Some order of each batch must explain its replies and all that can be seen afterwards. An
// interrupted call may or may not have had its effect, so the test keeps every state that
// is still possible. The seed chooses the operations, but not how they interleave.
package model

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

var calls = flag.Int("calls", 750, "the least number of calls that the model test makes")

// The main thread is kept for the main goroutine. If it entered a node, /proc/self would follow it.
func init() { runtime.LockOSThread() }

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "test-programs", "build")})
}

// storage is a node's backend, and the filesystem under its pool.
type storage struct{ backend, filesystem string }

// layouts are taken in turn. An image is copied by reflink on xfs, and block by block elsewhere.
var layouts = [][2]storage{
	{{"image", "tmpfs"}, {"image", "xfs"}},
	{{"image", "ext4"}, {"dir", "tmpfs"}},
	{{"dir", "ext4"}, {"image", "xfs"}},
}

func TestRandomCallsOnTwoNodesFitTheModel(t *testing.T) {
	sandbox.Need(t, resticProgram, "mkfs.ext4", "mkfs.xfs")
	counts := newTally()
	t.Cleanup(func() { t.Logf("seed %d\n%s", harness.RandomSeed(), counts) })
	const longestEpisode = 500
	episodes := max(len(layouts), *calls/longestEpisode)
	for n := range episodes {
		t.Run(fmt.Sprint("episode ", n), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(uint64(harness.RandomSeed()), uint64(n)))
			e := newEpisode(t, layouts[n%len(layouts)], random, counts)
			for e.calls < *calls/episodes {
				e.run(e.drawBatch())
			}
			e.finish()
		})
	}
}
