package kernel

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// The model knows nothing of locks, records or devices. Calls run in batches,
// and some order of each batch must explain its replies and all that can then
// be seen. A killed call may or may not have had its effect, so the model keeps
// every world that is still possible.

const (
	modelVolumes, modelDirs = 3, 5
	callsAtOnce             = 4
	callsPerEpisode         = 200
	firstSize               = 4 // MiB
)

type modelVolume struct {
	exists, attached bool
	leastSize        int
	content, origin  string
}

// world is comparable. A directory has the name of its volume, or nothing.
type world struct {
	volumes [modelVolumes]modelVolume
	dirs    [modelDirs]string
}

func (w *world) volume(name string) *modelVolume { return &w.volumes[name[0]-'a'] }
func (w *world) isMounted(name string) bool      { return slices.Contains(w.dirs[:], name) }

type operation struct {
	verb, name, source string
	dir, size          int

	// killAfter is zero for a call that is left to finish, and has a code.
	killAfter int
	code      string
}

// apply is the whole specification. It returns the reply's code.
func (w *world) apply(o operation) string {
	v := w.volume(o.name)
	switch {
	case o.verb == "gc", o.verb == "provision" && v.exists, o.verb == "clone" && v.origin == o.source, o.verb == "detach" && !v.attached:
	case o.verb == "unmount":
		w.dirs[o.dir] = ""
	case o.verb == "provision":
		*v = modelVolume{exists: true, leastSize: firstSize}
	case o.verb == "clone" && v.exists, o.verb == "mount" && w.dirs[o.dir] != "" && w.dirs[o.dir] != o.name:
		return "Conflict"
	case o.verb == "clone" && w.volume(o.source).exists:
		*v = modelVolume{exists: true, leastSize: w.volume(o.source).leastSize, content: w.volume(o.source).content, origin: o.source}
	case o.verb == "delete" && v.attached, (o.verb == "delete" || o.verb == "detach") && w.isMounted(o.name):
		return "InUse"
	case o.verb == "delete":
		*v = modelVolume{}
	case !v.exists:
		return "NotFound"
	case o.verb == "mount":
		w.dirs[o.dir] = o.name
	case o.verb == "expandvolume":
		v.leastSize = max(v.leastSize, o.size)
	default:
		v.attached = o.verb == "attach"
	}
	return ""
}

// explain adds to next the worlds that some order of the batch leads to.
func explain(w world, batch []operation, next map[world]bool) {
	if len(batch) == 0 {
		next[w] = true
	}
	for i, o := range batch {
		rest, after := slices.Delete(slices.Clone(batch), i, i+1), w
		if code := after.apply(o); code == o.code || o.killAfter > 0 {
			explain(after, rest, next)
		}
		if o.killAfter > 0 {
			explain(w, rest, next)
		}
	}
}

func (o operation) arguments() []string {
	dir := strconv.Itoa(o.dir)
	return map[string][]string{
		"provision":    {"provision", named(o.name, "size", fmt.Sprint(firstSize, "Mi"))},
		"clone":        {"provision", named(o.name, "fromVolume", o.source)},
		"delete":       {"delete", named(o.name)},
		"mount":        {"mount", dir, named(o.name)},
		"unmount":      {"unmount", dir},
		"attach":       {"attach", named(o.name), "node"},
		"detach":       {"detach", o.name, "node"},
		"expandvolume": {"expandvolume", named(o.name), "", fmt.Sprint(o.size, "Mi"), "0"},
		"gc":           {"gc", "-o", "json"},
	}[o.verb]
}

type episode struct {
	driver
	random *rand.Rand
	verbs  []string
	worlds map[world]bool
}

// draw gives each call its own directory, as the kubelet does.
func (e *episode) draw() (batch []operation) {
	name := func() string { return string(rune('a' + e.random.IntN(modelVolumes))) }
	for _, dir := range e.random.Perm(modelDirs)[:callsAtOnce] {
		o := operation{verb: e.verbs[e.random.IntN(len(e.verbs))], name: name(), source: name(), dir: dir, size: firstSize + e.random.IntN(40)}
		if e.random.IntN(3) == 0 {
			o.killAfter = 1 + e.random.IntN(1+e.random.IntN(30))
		}
		batch = append(batch, o)
	}
	return batch
}

func (e *episode) run(batch []operation) {
	var running sync.WaitGroup
	for i := range batch {
		running.Go(func() {
			switch o := &batch[i]; {
			case o.killAfter > 0:
				e.KillAfter(o.killAfter, o.arguments()...)
			case o.verb == "gc":
				if output, err := e.Command("gc").CombinedOutput(); err != nil {
					o.code = string(output)
				}
			default:
				reply := e.Call(o.arguments()...)
				o.code = reply.Code
				e.T.Logf("%s %s", o.arguments(), reply.Message)
			}
		})
	}
	running.Wait()
	next := map[world]bool{}
	for w := range e.worlds {
		explain(w, batch, next)
	}
	require.NotEmpty(e.T, next, "no order explains %+v in %+v", batch, e.worlds)
	e.worlds = next
	e.T.Logf("%+v", batch)
}

// observe drops the worlds that the pool's listing and the mounted files rule out.
func (e *episode) observe() {
	listed := map[string]harness.Volume{}
	var dirs, contents [modelDirs]string
	for _, v := range e.Volumes() {
		listed[v.Name] = v
		for _, m := range v.Mounts {
			dir := int(m.Dir[len(m.Dir)-1] - '0')
			dirs[dir], contents[dir] = v.Name, e.Read(m.Dir)
		}
	}
	for dir, name := range dirs {
		require.Equal(e.T, name != "", len(sandbox.Mounts(e.T, e.Path(strconv.Itoa(dir)))) > 0, "the kernel, on directory %d", dir)
	}
	before := maps.Clone(e.worlds)
	maps.DeleteFunc(e.worlds, func(w world, _ bool) bool {
		for i, want := range w.volumes {
			got, exists := listed[string(rune('a'+i))]
			if exists != want.exists || got.Size < int64(want.leastSize)*mebibyte || (got.AttachedTo != "") != want.attached {
				return true
			}
		}
		for dir, name := range w.dirs {
			if name != dirs[dir] || name != "" && w.volume(name).content != contents[dir] {
				return true
			}
		}
		return false
	})
	require.NotEmpty(e.T, e.worlds, "%+v with %q fits none of %+v", listed, contents, before)
}

// write changes a mounted volume, on which all worlds agree after observe.
func (e *episode) write(dir int, text string) {
	next := map[world]bool{}
	for w := range e.worlds {
		if w.dirs[dir] == "" {
			return
		}
		w.volume(w.dirs[dir]).content = text
		next[w] = true
	}
	e.worlds = next
	run(e.T, "sh", "-ec", `printf "$1" >"$0/file"`, e.Path(strconv.Itoa(dir)), text)
}

// finish shows every volume's content, and then that nothing has leaked.
func (e *episode) finish() {
	for dir := range modelDirs {
		e.run([]operation{{verb: "unmount", name: "a", dir: dir}})
	}
	for _, name := range e.Names() {
		e.run([]operation{{verb: "mount", name: name}})
		e.observe()
		e.run([]operation{{verb: "unmount", name: name}})
		if slices.Contains(e.verbs, "detach") {
			e.run([]operation{{verb: "detach", name: name}})
			requireSound(e.T, e.PoolPath("volumes", e.Describe(name).Key, "image"), "ext4")
		}
	}
	e.Text("gc")
	e.RequireNoLeftovers()
}

func TestRandomCallsAndKillsFitTheModel(t *testing.T) {
	t.Parallel()
	calls := 800
	if harness.Soaking() {
		calls = 10_000
	}
	common := []string{"provision", "provision", "delete", "delete", "mount", "mount", "mount", "unmount", "unmount", "unmount", "unmount", "expandvolume", "gc"}
	for n := range calls / callsPerEpisode {
		t.Run(strconv.Itoa(n), func(t *testing.T) {
			pool, verbs := imagePool, append(slices.Clone(common), "clone", "clone", "attach", "detach", "detach")
			if n%4 == 3 {
				pool, verbs = dirPool, common
			}
			e := episode{newDriver(t, pool), rand.New(rand.NewPCG(uint64(harness.RandomSeed()), uint64(n))), verbs, map[world]bool{{}: true}}
			e.Argv = []string{harness.Program("stowage-lite")}
			for batch := range callsPerEpisode / callsAtOnce {
				e.run(e.draw())
				e.observe()
				e.write(e.random.IntN(modelDirs), strconv.Itoa(batch))
			}
			e.finish()
		})
	}
}
