//go:build e2e

package model

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

const operationsAtOnce = 5 // in each pool

// verbTable says how often each verb is drawn, and what it needs.
var verbTable = []struct {
	verb   verb
	weight int

	// changes is about how many of its system calls change something. Faults are spread over them.
	changes int

	// plain is its front end where that is not CSI.
	plain frontEnd

	hasRPC, needsImages, runsTools bool
}{
	{verb: write, weight: 160},
	{verb: mountVolume, weight: 190, changes: 26, plain: flexVolume, hasRPC: true, runsTools: true},
	{verb: unmount, weight: 260, changes: 12, plain: flexVolume, hasRPC: true},
	{verb: provision, weight: 16, changes: 22, plain: flexVolume, hasRPC: true, runsTools: true},
	{verb: clone, weight: 70, changes: 36, plain: flexVolume, hasRPC: true, needsImages: true},
	{verb: fromSnapshot, weight: 70, changes: 24, plain: flexVolume, hasRPC: true, needsImages: true},
	{verb: remove, weight: 45, changes: 10, plain: flexVolume, hasRPC: true},
	{verb: attach, weight: 6, changes: 14, plain: flexVolume, needsImages: true},
	{verb: detach, weight: 30, changes: 12, plain: flexVolume, needsImages: true},
	{verb: growStorage, weight: 20, changes: 20, plain: flexVolume, hasRPC: true},
	{verb: growFilesystem, weight: 20, changes: 34, plain: flexVolume, hasRPC: true, runsTools: true},
	{verb: takeSnapshot, weight: 55, changes: 36, plain: command, hasRPC: true, needsImages: true},
	{verb: removeSnapshot, weight: 50, changes: 10, plain: command, hasRPC: true, needsImages: true},
	{verb: rollBack, weight: 190, changes: 50, plain: command, needsImages: true},
	{verb: export, weight: 16, changes: 70, plain: command},
	{verb: exportSnapshot, weight: 8, changes: 60, plain: command, needsImages: true},
	{verb: importTar, weight: 20, changes: 70, plain: command, runsTools: true},
	{verb: backUp, weight: 3, changes: 70, plain: command, runsTools: true},
	{verb: restore, weight: 20, changes: 70, plain: command, runsTools: true},
	{verb: collect, weight: 14, changes: 14, plain: command},
}

func pick[Item any](random *rand.Rand, from []Item) Item { return from[random.IntN(len(from))] }

func (e *episode) drawBatch() (batch []*operation) {
	for _, p := range e.pools {
		var own []*operation
		for len(own) < operationsAtOnce {
			if o := e.draw(p, own); o != nil {
				own = append(own, o)
			}
		}
		batch = append(batch, own...)
	}
	return batch
}

// draw returns an operation that can run beside some others, or nil. Most are chosen
// to change something, since a call that is refused at once tests little.
func (e *episode) draw(p *pool, others []*operation) *operation {
	total := 0
	for _, row := range verbTable {
		total += row.weight
	}
	i := 0
	for n := e.random.IntN(total); n >= verbTable[i].weight; i++ {
		n -= verbTable[i].weight
	}
	row, n := verbTable[i], pick(e.random, p.nodes)
	if row.needsImages && !n.hasSnapshots() {
		return nil
	}
	isArbitrary := row.verb != write && e.random.IntN(32) == 0
	for range 12 {
		o := &operation{node: n, verb: row.verb, frontEnd: row.plain}
		if row.hasRPC && e.random.IntN(2) == 0 {
			o.frontEnd = csi
		}
		if e.drawArguments(p, o) && p.allows(o, others) && (isArbitrary || p.wouldChange(*o)) {
			e.drawFault(o, row.changes, row.runsTools, others)
			return o
		}
	}
	return nil
}

// drawArguments returns false if there is nothing yet to import or to restore.
func (e *episode) drawArguments(p *pool, o *operation) bool {
	r := e.random
	o.volume, o.source, o.snapshot = r.IntN(volumeCount), r.IntN(volumeCount), r.IntN(snapshotCount)
	o.dir, o.size, o.readOnly = o.node.firstDir+r.IntN(dirsPerNode), firstSize+r.IntN(largestSize-firstSize+1), r.IntN(6) == 0
	o.delay = time.Duration(r.IntN(3)*r.IntN(5000)) * time.Microsecond
	switch o.verb {
	case write, unmount:
		o.volume = p.likely.mounts[o.dir].volume
	case takeSnapshot:
		o.snapshot -= o.snapshot % namesPerStem
	case rollBack:
		o.volume = p.likely.snapshots[o.snapshot].volume
	case export, exportSnapshot:
		o.copy.id = fmt.Sprintf("%s/%x%s", e.archiveDir, r.Uint64(), pick(r, []string{".tar", ".tar", ".tar.gz"}))
	case importTar, restore:
		copies := map[verb][]portableCopy{importTar: e.archives, restore: e.backups}[o.verb]
		if len(copies) == 0 {
			return false
		}
		// The other node's are preferred.
		if o.copy = pick(r, copies); o.copy.madeOn == o.node {
			o.copy = pick(r, copies)
		}
	default:
	}
	return true
}

// wouldChange reports whether an operation that ran alone would succeed, and do more than nothing.
func (p *pool) wouldChange(o operation) bool {
	after := p.likely
	switch o.verb {
	case collect, write:
		return true
	case export, exportSnapshot, backUp:
		o.code = noReply // there is no copy to check yet
		return after.apply(o) == success
	case rollBack:
		o.code = noReply
		o.wasHit = true
		return slices.ContainsFunc(after.successors(o), func(s state) bool { return s != p.likely })
	default:
		return after.apply(o) == success && after != p.likely
	}
}

// allows keeps to what the kubelet and pods would do, and to what the model has room for.
func (p *pool) allows(o *operation, others []*operation) bool {
	usesDir := func(o *operation) bool { return o.verb == write || o.verb == mountVolume || o.verb == unmount }
	readsLive := func(o *operation) bool { return (o.verb == export || o.verb == backUp) && !o.node.hasSnapshots() }
	rollbacks := 0
	for _, other := range others {
		switch isSameVolume := o.volume == other.volume; {
		case usesDir(o) && usesDir(other) && o.dir == other.dir,
			o.verb == backUp && other.verb == backUp,
			isSameVolume && o.verb == write && (other.verb == write || readsLive(other)),
			isSameVolume && other.verb == write && readsLive(o):
			return false
		case other.verb == rollBack:
			rollbacks++
		}
	}
	if m := p.likely.mounts[o.dir]; o.verb == write {
		return m.exists && !m.readOnly
	}
	for s := range p.states {
		free := slices.DeleteFunc(undoSnapshots(o.snapshot), func(undo int) bool { return s.snapshots[undo].exists })
		if s.snapshots[o.snapshot].mayBeUnlisted || o.verb == rollBack && len(free) <= rollbacks {
			return false
		}
	}
	return true
}

// drawFault gives a fault to about a fifth of the calls.
func (e *episode) drawFault(o *operation, changes int, runsTools bool, others []*operation) {
	// A node relays one CSI call at a time.
	isRelayBusy := slices.ContainsFunc(others, func(other *operation) bool { return other.node == o.node && other.isRelayed() })
	if o.verb == write || o.frontEnd == csi && isRelayBusy {
		return
	}
	if !o.node.hasSnapshots() {
		changes = changes/2 + 2 // a directory needs no device
	}
	switch n := e.random.IntN(280); {
	case n < 32:
		o.fault, o.step = killDriver, 1+e.random.IntN(changes)
	case n < 46:
		o.fault, o.step = fault(systemCallFaults[0]), 1+e.random.IntN(6*changes) // EIO can also befall a read
	case n < 60:
		o.fault, o.step = fault(pick(e.random, systemCallFaults[1:])), 1+e.random.IntN(changes)
	case n < 70 && runsTools:
		o.fault = pick(e.random, []fault{toolFails, toolFailsLate})
	case n >= 278 && o.frontEnd == csi:
		o.fault, o.step = killServer, e.random.IntN(30)
	}
}
