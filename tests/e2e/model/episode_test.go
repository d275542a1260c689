//go:build e2e

package model

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// pool is what the test knows of some storage.
type pool struct {
	nodes []*node

	// states are those that are still possible, and likely is one of them. They agree on all that can be seen.
	states map[state]bool
	likely state

	listedSnapshots map[string]listedSnapshot

	// unfinished is as for isExcused.
	unfinished [volumeCount]bool
}

type episode struct {
	*testing.T
	random *rand.Rand
	tally  *tally
	pools  []*pool

	archiveDir, repository string
	archives, backups      []portableCopy

	calls   int
	history []*operation
}

func newEpisode(t *testing.T, layout [2]storage, random *rand.Rand, counts *tally) *episode {
	e := &episode{T: t, random: random, tally: counts, archiveDir: sandbox.Dir(t), repository: newRepository(t)}
	for number, s := range layout {
		e.pools = append(e.pools, &pool{nodes: []*node{newNode(t, number, s, e.repository)}, states: map[state]bool{{}: true}})
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("on %v, the last operations were:\n%s", layout, describe(e.history[max(len(e.history)-50, 0):]))
		}
	})
	return e
}

func describe(operations []*operation) string {
	var text strings.Builder
	for _, o := range operations {
		fmt.Fprintln(&text, o)
	}
	return text.String()
}

// run performs a batch, and checks it.
func (e *episode) run(batch []*operation) {
	for _, o := range batch {
		e.history = append(e.history, o)
		o.id = len(e.history)
	}
	e.perform(batch)
	for _, o := range batch {
		if server := o.node.server; server.wasKilled.Load() {
			server.awaitEnd()
			o.node.do(server.start)
		}
		switch o.verb {
		case export, exportSnapshot:
			e.readArchive(o)
		case backUp:
			e.readBackup(o)
		default:
		}
	}
	for _, p := range e.pools {
		if own := slices.DeleteFunc(slices.Clone(batch), func(o *operation) bool { return !slices.Contains(p.nodes, o.node) }); len(own) > 0 {
			e.check(p, own)
		}
	}
	e.calls += e.tally.add(batch)
}

// perform runs the operations at once. A pod keeps writing while a call of the batch copies its volume.
func (e *episode) perform(batch []*operation) {
	var calls, writes sync.WaitGroup
	callsEnded := make(chan struct{})
	for _, o := range batch {
		if o.verb != write {
			calls.Go(func() { time.Sleep(o.delay); o.node.enter(o.call) })
			continue
		}
		isCopied := slices.ContainsFunc(batch, func(other *operation) bool {
			return other.node == o.node && (other.verb == clone && other.source == o.volume ||
				other.volume == o.volume && slices.Contains([]verb{takeSnapshot, export, backUp}, other.verb))
		})
		writes.Go(func() { time.Sleep(o.delay); o.node.enter(func() { o.write(isCopied, callsEnded) }) })
	}
	// Nothing can end a write to a filesystem that has been left frozen, so that must end the whole test.
	const patience = 30 * time.Minute
	stuck := time.AfterFunc(patience, func() { panic("a batch is stuck:\n" + describe(batch)) })
	defer stuck.Stop()
	calls.Wait()
	close(callsEnded)
	writes.Wait()
}

func (o *operation) write(repeats bool, until <-chan struct{}) {
	const mostRounds, pause = 100, 3 * time.Millisecond
	for round := range mostRounds {
		if !assert.NoError(o.node.T, writeContent(o.node.dirPath(o.dir), o.id, round)) || !repeats {
			return
		}
		select {
		case <-until:
			return
		case <-time.After(pause):
		}
	}
}

// check keeps the states that explain a batch's replies, and what can be seen after it.
func (e *episode) check(p *pool, batch []*operation) {
	for _, o := range batch {
		o.isExcused = isExcused(o, batch, p.unfinished)
	}
	explained := explain(p.states, batch)
	require.NotEmpty(e, explained, "no order explains these replies:\n%sin %+v", describe(batch), p.likely)
	changesSnapshots := slices.ContainsFunc(batch, func(o *operation) bool {
		return o.verb == takeSnapshot || o.verb == removeSnapshot || o.verb == rollBack || o.verb == collect
	})
	seen, before := p.observe(changesSnapshots), p.likely
	p.states = map[state]bool{}
	for s := range explained {
		if seen.fits(&s) {
			p.states[s], p.likely = true, s
		}
	}
	require.NotEmpty(e, p.states, "no order of these:\n%sleads from %+v\nto %+v", describe(batch), before, seen)
	if slices.ContainsFunc(batch, func(o *operation) bool { return o.verb == collect && o.code == success && !o.wasHit }) {
		clear(p.unfinished[:])
	}
	for _, o := range batch {
		if (o.verb == importTar || o.verb == restore) && o.isInterrupted() {
			p.unfinished[o.volume] = true
		}
	}
}

// observation is what the driver lists, and what the kernel shows at each directory.
type observation struct {
	volumes   map[string]harness.Volume
	snapshots map[string]listedSnapshot
	mounts    [2 * dirsPerNode]observedMount

	hasDevices bool
}

type listedSnapshot struct {
	Name, Volume string
	Size         int
}

type observedMount struct {
	volume            string
	readOnly          bool
	content, capacity int
}

func (seen observation) String() (text string) {
	for name, v := range seen.volumes {
		text += fmt.Sprintf("\n%s: %d bytes, attached to %q", name, v.Size, v.AttachedTo)
	}
	return text + fmt.Sprintf("\n%+v\n%+v", seen.snapshots, seen.mounts)
}

// observe lists the snapshots again only if it is asked to, which saves a process for most batches.
func (p *pool) observe(listsSnapshots bool) observation {
	if listsSnapshots {
		p.listedSnapshots = map[string]listedSnapshot{}
	}
	seen := observation{volumes: map[string]harness.Volume{}, snapshots: p.listedSnapshots}
	for _, n := range p.nodes {
		n.do(func() {
			var volumes []harness.Volume
			var snapshots []listedSnapshot
			require.NoError(n.T, json.Unmarshal([]byte(n.Text("ls", "--quick", "-o", "json")), &volumes))
			if seen.hasDevices = n.hasSnapshots(); n.hasSnapshots() && listsSnapshots {
				require.NoError(n.T, json.Unmarshal([]byte(n.Text("snapshot", "ls", "-o", "json")), &snapshots))
			}
			mounted := map[string]string{}
			for _, v := range volumes {
				seen.volumes[v.Name] = v
				for _, m := range v.Mounts {
					mounted[m.Dir] = v.Name
				}
			}
			for _, s := range snapshots {
				seen.snapshots[s.Name] = s
			}
			for dir := n.firstDir; dir < n.firstDir+dirsPerNode; dir++ {
				seen.mounts[dir] = n.observeMount(n.dirPath(dir), mounted[n.dirPath(dir)])
			}
		})
	}
	return seen
}

func (n *node) observeMount(dir, listedVolume string) observedMount {
	end := withoutForks()
	isMounted, _ := mountinfo.Mounted(dir) // false if it is missing
	end()
	require.Equal(n.T, listedVolume != "", isMounted, "the kernel and the driver differ on %s", dir)
	if !isMounted {
		return observedMount{}
	}
	var stat unix.Statfs_t
	require.NoError(n.T, unix.Statfs(dir, &stat))
	content, err := readContent(dir)
	require.NoError(n.T, err, "%s at %s", listedVolume, dir)
	return observedMount{listedVolume, stat.Flags&unix.ST_RDONLY != 0, content, int(stat.Blocks) * int(stat.Frsize)}
}

// fits also notes in the state which snapshots have now been listed.
func (seen observation) fits(s *state) bool {
	known := 0
	for i, want := range s.volumes {
		got, isListed := seen.volumes[volumeName(i)]
		if isListed != want.exists || got.Size != int64(want.size)<<20 || (got.AttachedTo != "") != want.attached {
			return false
		} else if isListed {
			known++
		}
	}
	for i, want := range s.snapshots {
		got, isListed := seen.snapshots[snapshotName(i)]
		if isListed && want.exists && got.Volume == volumeName(want.volume) && got.Size == want.size<<20 {
			s.snapshots[i].mayBeUnlisted = false
			known++
		} else if isListed || want.exists && !want.mayBeUnlisted {
			return false
		}
	}
	return known == len(seen.volumes)+len(seen.snapshots) && seen.fitsMounts(s)
}

func (seen observation) fitsMounts(s *state) bool {
	for dir, want := range s.mounts {
		got, v := seen.mounts[dir], s.volumes[want.volume]
		if !want.exists && got.volume == "" {
			continue
		}
		// The journal and the inode tables come out of the size.
		isTooSmall := seen.hasDevices && got.capacity < (v.grownTo<<20)*7/8-(3<<19)
		if !want.exists || got.volume != volumeName(want.volume) || got.readOnly != want.readOnly || got.content != v.content || isTooSmall {
			return false
		}
	}
	return true
}

// finish requires that gc leaves nothing behind, and then reads all that remains.
func (e *episode) finish() {
	for _, p := range e.pools {
		e.release(p)
		n := p.nodes[0]
		for v := range volumeCount {
			if p.likely.volumes[v].exists {
				e.run([]*operation{{node: n, verb: mountVolume, frontEnd: flexVolume, volume: v, dir: n.firstDir}})
				e.run([]*operation{{node: n, verb: unmount, frontEnd: csi, volume: v, dir: n.firstDir}})
				e.checkFilesystem(n, v)
			}
		}
		for s := range snapshotCount {
			if p.likely.snapshots[s].exists {
				file := filepath.Join(e.archiveDir, n.name+snapshotName(s)+".tar")
				e.run([]*operation{{node: n, verb: exportSnapshot, frontEnd: command, snapshot: s, copy: portableCopy{id: file}}})
			}
		}
		n.do(n.RequireNoLeftovers)
	}
	files, err := os.ReadDir(e.archiveDir)
	require.NoError(e, err)
	require.Len(e, files, len(e.archives), "an export has left a draft")
	if len(e.backups) > 0 {
		require.Len(e, e.listBackups(e.pools[0].nodes[0]), len(e.backups))
	}
}

// release ends every use of a pool, and runs gc. The pool must then hold only what the model has.
func (e *episode) release(p *pool) {
	for _, n := range p.nodes {
		for dir := n.firstDir + dirsPerNode - 1; dir >= n.firstDir; dir-- {
			if m := p.likely.mounts[dir]; m.exists {
				e.run([]*operation{{node: n, verb: unmount, frontEnd: flexVolume, volume: m.volume, dir: dir}})
			}
		}
		for v := range volumeCount {
			if p.likely.volumes[v].attached {
				e.run([]*operation{{node: n, verb: detach, frontEnd: flexVolume, volume: v}})
			}
		}
		e.run([]*operation{{node: n, verb: collect, frontEnd: command}})
	}
	seen := p.observe(true)
	for s := range p.states {
		if slices.ContainsFunc(s.snapshots[:], func(s snapshot) bool { return s.mayBeUnlisted }) {
			delete(p.states, s)
		} else {
			p.likely = s
		}
	}
	require.NotEmpty(e, p.states, "what a rollback replaced is still missing after gc")
	for _, n := range p.nodes {
		n.do(func() {
			n.RequireNoLeftovers()
			require.Empty(e, sandbox.Mounts(e, n.Path("mounts")))
			stored, _ := filepath.Glob(n.PoolPath("volumes", "*", "volume.json"))
			require.Len(e, stored, len(seen.volumes)+len(seen.snapshots), "the pool has a volume that it does not list")
		})
	}
}

func (e *episode) checkFilesystem(n *node, v int) {
	if n.hasSnapshots() {
		n.do(func() { harness.Run(e, "e2fsck", "-fn", n.PoolPath("volumes", n.Describe(volumeName(v)).Key, "image")) })
	}
}
