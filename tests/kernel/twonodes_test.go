package kernel

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/tests/internal/harness"
)

// This is the model test for a disk that two nodes can reach; tests/e2e/model has the rest.
// Two engines, each with its own root and so its own locks, run on one sharedStorage.
// Some order of each batch of calls must explain their results, the owner and the data.

const firstSize = 4 // MiB

type sharedVolume struct {
	exists, wasMounted bool
	owner, content     string
	leastSize          int
}

// sharedWorld is comparable. mounts has the name of the volume that each node has, or nothing.
type sharedWorld struct {
	volumes [2]sharedVolume
	mounts  [2]string
}

type nodeCall struct {
	node                  int
	verb, name, namespace string
	size                  int
	outcome               backends.Failure
}

func (w *sharedWorld) volume(name string) *sharedVolume { return &w.volumes[name[0]-'a'] }

// apply is the whole specification. The volume "b" is only ever a clone of "a".
func (w *sharedWorld) apply(c nodeCall) backends.Failure {
	v, source := w.volume(c.name), w.volume("a")
	switch {
	case c.verb == "unmount":
		w.mounts[c.node] = ""
	case c.verb == "provision" && v.exists:
	case c.verb == "provision" && c.name == "a":
		*v = sharedVolume{exists: true, leastSize: firstSize}
	case c.verb == "provision" && source.exists:
		*v = *source
	case c.verb == "delete" && slices.Contains(w.mounts[:], c.name):
		return backends.ErrInUse
	case c.verb == "delete":
		*v = sharedVolume{}
	case !v.exists:
		return backends.ErrNotFound
	case c.verb == "grant":
		v.owner = c.namespace
	case c.verb == "expandvolume":
		v.leastSize = max(v.leastSize, c.size)
	case v.owner != c.namespace && (v.owner != "" || v.wasMounted):
		return backends.ErrDenied
	case w.mounts[1-c.node] == c.name:
		return backends.ErrInUse
	default:
		v.owner, v.wasMounted, w.mounts[c.node] = c.namespace, true, c.name
	}
	return ""
}

func explainShared(w sharedWorld, batch []nodeCall, next map[sharedWorld]bool) {
	if len(batch) == 0 {
		next[w] = true
	}
	for i, c := range batch {
		rest, after := slices.Delete(slices.Clone(batch), i, i+1), w
		if after.apply(c) == c.outcome {
			explainShared(after, rest, next)
		}
		// A call may find the volume held, for a moment, by a call of the other node. It then has no effect.
		if c.outcome == backends.ErrInUse || c.outcome == backends.ErrUnavailable {
			explainShared(w, rest, next)
		}
	}
}

func (n node) perform(ctx context.Context, c nodeCall) (err error) {
	switch c.verb {
	case "provision":
		r := map[string]engine.Request{"a": {Name: "a", Size: firstSize * mebibyte}, "b": {Name: "b", FromVolume: "a"}}[c.name]
		_, err = n.Create(ctx, r)
	case "delete":
		err = n.Delete(ctx, c.name)
	case "mount":
		err = n.Mount(ctx, n.dir, engine.Request{Name: c.name, Pod: &engine.Pod{Namespace: c.namespace}})
	case "unmount":
		err = n.Unmount(ctx, n.dir)
	case "grant":
		err = n.Grant(ctx, c.name, c.namespace)
	case "expandvolume":
		err = n.GrowStorage(ctx, engine.Request{Name: c.name}, "", int64(c.size)*mebibyte)
	}
	return err
}

type twoNodes struct {
	*testing.T
	nodes  [2]node
	random *rand.Rand
	worlds map[sharedWorld]bool
	mounts [2]string
}

func (e *twoNodes) draw(n int) nodeCall {
	verbs := []string{"provision", "provision", "delete", "mount", "mount", "mount", "grant", "expandvolume"}
	if e.mounts[n] != "" {
		verbs = []string{"unmount", "unmount", "grant", "expandvolume"}
	}
	pick := func(from ...string) string { return from[e.random.IntN(len(from))] }
	return nodeCall{node: n, verb: pick(verbs...), name: pick("a", "a", "b"), namespace: pick("shop", "bank"), size: firstSize + e.random.IntN(20)}
}

func (e *twoNodes) run(batch ...nodeCall) {
	var running sync.WaitGroup
	for i := range batch {
		running.Go(func() {
			c := &batch[i]
			err := e.nodes[c.node].perform(e.Context(), *c)
			if err != nil && !errors.As(err, &c.outcome) {
				c.outcome = backends.Failure(err.Error())
			}
			e.Logf("%+v: %v", *c, err)
		})
	}
	running.Wait()
	next := map[sharedWorld]bool{}
	for w := range e.worlds {
		explainShared(w, batch, next)
	}
	require.NotEmpty(e, next, "no order explains %+v in %+v", batch, e.worlds)
	e.worlds = next
}

// observe keeps the worlds that the storage and the mounted files allow, and then writes text to those.
func (e *twoNodes) observe(text string) {
	next := map[sharedWorld]bool{}
	for w := range e.worlds {
		if e.fits(w) {
			for _, name := range w.mounts {
				if name != "" {
					w.volume(name).content = text
				}
			}
			next[w], e.mounts = true, w.mounts
		}
	}
	require.NotEmpty(e, next, "what can be seen fits none of %+v", e.worlds)
	for n, name := range e.mounts {
		if name != "" {
			run(e, "sh", "-ec", `printf "$1" >"$0/file"; sync -f "$0"`, e.nodes[n].dir, text)
		}
	}
	e.worlds = next
}

func (e *twoNodes) fits(w sharedWorld) bool {
	for _, name := range []string{"a", "b"} {
		got, err := e.nodes[0].Describe(e.Context(), name, false)
		if want := w.volume(name); (err == nil) != want.exists || got.Labels.Owner != want.owner || got.Size < int64(want.leastSize)*mebibyte {
			return false
		}
	}
	for n, name := range w.mounts {
		if name != "" && run(e, "sh", "-c", `cat "$0/file" 2>/dev/null; :`, e.nodes[n].dir) != w.volume(name).content {
			return false
		}
	}
	return true
}

func TestTwoNodesOnOneBackendFitTheModel(t *testing.T) {
	episodes := 2
	if harness.Soaking() {
		episodes = 20
	}
	for n := range episodes {
		t.Run(strconv.Itoa(n), func(t *testing.T) {
			storage := newSharedStorage(t)
			storage.pause = func(string) { time.Sleep(rand.N(5 * time.Millisecond)) }
			e := twoNodes{T: t, nodes: storage.nodes(t), random: rand.New(rand.NewPCG(uint64(harness.RandomSeed()), uint64(n))), worlds: map[sharedWorld]bool{{}: true}}
			for batch := range 100 {
				e.run(e.draw(0), e.draw(1))
				e.observe(fmt.Sprint(batch))
			}
			e.run(nodeCall{node: 0, verb: "unmount", name: "a"}, nodeCall{node: 1, verb: "unmount", name: "a"})
		})
	}
}

// Each case stops one node's call at a step, runs a pod on the other node, and lets the call go on.
func TestACallThatIsOvertakenByAnotherNodeLosesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		call           nodeCall
		step           string
		noPrecondition bool
		refusal        backends.Failure
	}{
		"a grant":                     {call: nodeCall{verb: "grant", name: "a", namespace: "shop"}, step: "labels-read"},
		"a grant with a stale write":  {call: nodeCall{verb: "grant", name: "a", namespace: "shop"}, step: "labels-read", noPrecondition: true},
		"a growth":                    {call: nodeCall{verb: "expandvolume", name: "a", size: 16}, step: "grow"},
		"another namespace's mount":   {call: nodeCall{verb: "mount", name: "a", namespace: "bank"}, step: "open", refusal: backends.ErrDenied},
		"a clone of the blank volume": {call: nodeCall{verb: "provision", name: "b"}, step: "clone"},
	} {
		t.Run(name, func(t *testing.T) {
			storage := newSharedStorage(t)
			nodes := storage.nodes(t)
			asPod := func(name string, use func(dir string)) {
				require.NoError(t, nodes[1].perform(t.Context(), nodeCall{verb: "mount", name: name, namespace: "shop"}))
				use(nodes[1].dir)
				require.NoError(t, nodes[1].Unmount(t.Context(), nodes[1].dir))
			}
			require.NoError(t, nodes[1].perform(t.Context(), nodeCall{verb: "provision", name: "a"}))
			overtaken := false
			storage.noPrecondition, storage.pause = c.noPrecondition, func(step string) {
				if step == c.step && !overtaken {
					overtaken = true
					asPod("a", func(dir string) { require.NoError(t, os.WriteFile(dir+"/file", []byte("precious"), 0o600)) })
				}
			}
			var refusal backends.Failure
			if err := nodes[0].perform(t.Context(), c.call); !errors.As(err, &refusal) {
				require.NoError(t, err)
			}
			require.Equal(t, c.refusal, refusal)
			require.True(t, overtaken)
			asPod(c.call.name, func(dir string) {
				require.Equal(t, "precious", run(t, "cat", dir+"/file"))
				require.Greater(t, capacity(t, dir), int64(c.call.size)*mebibyte*2/3)
			})
		})
	}
}
