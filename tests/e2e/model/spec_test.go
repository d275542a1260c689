//go:build e2e

package model

import (
	"fmt"
	"slices"
)

// This file is the specification. It knows nothing of locks, records or devices.

const (
	volumeCount = 3

	// A snapshot's number says which name it has: x, x.undo-1, x.undo-2, x.undo-3, y, y.undo-1 and so on.
	namesPerStem  = 4
	snapshotCount = 2 * namesPerStem

	// The first of a node's directories is for staging, and the others are for pods.
	dirsPerNode = 5

	firstSize, largestSize = 4, 20 // MiB
)

// volumeName is the name that CSI's CreateVolume gives, so that both front ends reach the same volumes.
func volumeName(v int) string { return fmt.Sprintf("%c.%s", 'a'+v, poolName) }

func snapshotName(s int) string {
	stem := string(rune('x' + s/namesPerStem))
	if s%namesPerStem == 0 {
		return stem
	}
	return fmt.Sprint(stem, ".undo-", s%namesPerStem)
}

// undoSnapshots returns the snapshots in which a rollback to s may keep what it replaces.
func undoSnapshots(s int) []int {
	first := s - s%namesPerStem
	return []int{first + 1, first + 2, first + 3}
}

func isStaging(dir int) bool { return dir%dirsPerNode == 0 }

// code is that of a reply. The driver's are spelled out, since they are public interface.
type code string

const (
	success     code = ""
	notFound    code = "NotFound"
	conflict    code = "Conflict"
	inUse       code = "InUse"
	unavailable code = "Unavailable"

	// noReply is the code of a call that was killed.
	noReply code = "no reply"

	// impossible is the model's answer where no reply could be right.
	impossible code = "impossible"
)

// data is what a copy takes from its source.
type data struct {
	// content is the ID of the last write, or zero for none.
	content int

	// lineage is the ID of the operation that made the filesystem.
	lineage int

	size int // MiB
}

type volume struct {
	data
	exists, attached bool

	// origin is what it was cloned from, if anything.
	origin string

	// grownTo is the size that its filesystem is known to have reached.
	grownTo int
}

type snapshot struct {
	data
	exists bool
	volume int

	// mayBeUnlisted is set for what an interrupted rollback has kept, which may appear only at the next gc.
	mayBeUnlisted bool
}

type mount struct {
	exists, readOnly bool
	volume           int
}

// state is that of one pool. It is comparable.
type state struct {
	volumes   [volumeCount]volume
	snapshots [snapshotCount]snapshot
	mounts    [2 * dirsPerNode]mount
}

func (s state) String() (text string) {
	for i, v := range s.volumes {
		if v.exists {
			text += fmt.Sprintf("\n%s: %+v", volumeName(i), v)
		}
	}
	for i, taken := range s.snapshots {
		if taken.exists {
			text += fmt.Sprintf("\n%s: %+v", snapshotName(i), taken)
		}
	}
	for dir, m := range s.mounts {
		if m.exists {
			text += fmt.Sprintf("\nmounts/%d: %+v", dir, m)
		}
	}
	return text
}

func (s *state) isMounted(v int) bool {
	return slices.ContainsFunc(s.mounts[:], func(m mount) bool { return m.exists && m.volume == v })
}

func (s *state) hasPod(v int) bool {
	for dir, m := range s.mounts {
		if m.exists && m.volume == v && !isStaging(dir) {
			return true
		}
	}
	return false
}

// apply changes the state as an operation that runs alone would, and returns the code of its reply.
func (s *state) apply(o operation) code {
	v := &s.volumes[o.volume]
	switch o.verb {
	case write:
		s.volumes[s.mounts[o.dir].volume].content = o.id
	case provision:
		if !v.exists {
			*v = volume{exists: true, data: data{lineage: o.id, size: firstSize}}
		}
	case clone:
		return v.copyFrom(volumeName(o.source), s.volumes[o.source].exists, s.volumes[o.source].data)
	case fromSnapshot:
		return v.copyFrom(snapshotName(o.snapshot), s.snapshots[o.snapshot].exists, s.snapshots[o.snapshot].data)
	case importTar, restore:
		if v.exists {
			return conflict
		}
		*v = volume{exists: true, data: data{content: o.copy.content, lineage: o.id, size: o.copy.size}}
	case remove:
		if v.attached || s.isMounted(o.volume) {
			return inUse
		}
		*v = volume{}
	case detach:
		if v.attached && s.isMounted(o.volume) {
			return inUse
		}
		v.attached = false
	case mountVolume:
		return s.mount(o)
	case unmount:
		return s.unmount(o)
	case takeSnapshot, removeSnapshot, exportSnapshot, rollBack:
		return s.applyToSnapshot(o)
	case collect:
	default:
		return s.applyToExisting(o)
	}
	return success
}

func (v *volume) copyFrom(origin string, originExists bool, original data) code {
	switch {
	case v.exists && v.origin != origin:
		return conflict
	case v.exists:
	case !originExists:
		return notFound
	default:
		*v = volume{exists: true, data: original, origin: origin}
	}
	return success
}

func (s *state) mount(o operation) code {
	v, want := &s.volumes[o.volume], mount{exists: true, volume: o.volume, readOnly: o.readOnly}
	switch there := s.mounts[o.dir]; {
	case there.exists && there != want:
		return conflict
	case !v.exists:
		return notFound
	}
	// The first writer's mount finishes a growth, but does not fail for it.
	if !o.readOnly && !o.wasHit && !s.isMounted(o.volume) {
		v.grownTo = v.size
	}
	s.mounts[o.dir] = want
	return success
}

func (s *state) unmount(o operation) code {
	// A call that cannot read the pool's records unmounts all the same, so that pods can stop.
	isForced := o.wasHit && o.code != inUse
	if m := s.mounts[o.dir]; m.exists && isStaging(o.dir) && s.hasPod(m.volume) && !isForced {
		return inUse
	}
	s.mounts[o.dir] = mount{}
	return success
}

func (s *state) applyToExisting(o operation) code {
	v := &s.volumes[o.volume]
	if !v.exists {
		return notFound
	}
	switch o.verb {
	case attach:
		v.attached = true
	case growStorage:
		v.size = max(v.size, o.size)
	case growFilesystem:
		v.size = max(v.size, o.size)
		// Not every host lets a mounted ext4 grow.
		if s.isMounted(o.volume) && o.code != success {
			return inUse
		}
		if o.code == success {
			v.grownTo = v.size
		}
	default:
		return checkCopy(o, v.data)
	}
	return success
}

// checkCopy holds an export or a backup to the content of its instant.
func checkCopy(o operation, source data) code {
	if o.code == success && (o.copy.content != source.content || o.verb == backUp && o.copy.size != source.size) {
		return impossible
	}
	return success
}

func (s *state) applyToSnapshot(o operation) code {
	taken, isCSI := &s.snapshots[o.snapshot], o.frontEnd == csi
	switch {
	case o.verb == takeSnapshot && taken.exists:
		if !isCSI || taken.volume != o.volume {
			return conflict
		}
	case o.verb == takeSnapshot && s.volumes[o.volume].exists:
		*taken = snapshot{exists: true, data: s.volumes[o.volume].data, volume: o.volume}
	case o.verb == removeSnapshot && (taken.exists || isCSI):
		*taken = snapshot{}
	case !taken.exists:
		return notFound
	case o.verb == exportSnapshot:
		return checkCopy(o, taken.data)
	default:
		return s.rollBack(o, *taken)
	}
	return success
}

func (s *state) rollBack(o operation, to snapshot) code {
	v := &s.volumes[to.volume]
	switch {
	case !v.exists:
		return notFound
	case v.lineage != to.lineage || v.size < to.size:
		return conflict
	case v.attached || s.isMounted(to.volume):
		return inUse
	case o.kept == 0 || s.snapshots[o.kept].exists:
		return impossible
	}
	s.snapshots[o.kept] = snapshot{exists: true, data: v.data, volume: to.volume, mayBeUnlisted: o.code != success}
	v.content, v.grownTo = to.content, 0
	return success
}

// successors returns the states that an operation may have led to, given its reply.
func (s state) successors(o operation) (next []state) {
	// A name stays reserved for what an interrupted rollback has replaced.
	awaitsName := o.verb == rollBack && o.code == inUse && slices.ContainsFunc(undoSnapshots(o.snapshot), func(undo int) bool { return s.snapshots[undo].mayBeUnlisted })
	if o.isExcused || o.isInterrupted() || awaitsName {
		next = append(next, s)
	}
	candidates := []int{o.kept}
	if o.verb == rollBack && o.isInterrupted() {
		candidates = undoSnapshots(o.snapshot)
	}
	for _, o.kept = range candidates {
		after := s
		if after.apply(o) == o.code || o.isInterrupted() {
			next = append(next, after)
		}
	}
	return next
}

// explain returns the states that some order of a batch leads to.
func explain(states map[state]bool, batch []*operation) map[state]bool {
	type progress struct {
		state
		done uint // a bit for each operation
	}
	reached := map[progress]bool{}
	for s := range states {
		reached[progress{state: s}] = true
	}
	for range batch {
		further := map[progress]bool{}
		for p := range reached {
			for i, o := range batch {
				if p.done&(1<<i) != 0 {
					continue
				}
				for _, s := range p.successors(*o) {
					further[progress{s, p.done | 1<<i}] = true
				}
			}
		}
		reached = further
	}
	final := map[state]bool{}
	for p := range reached {
		final[p.state] = true
	}
	return final
}

// isExcused reports whether a call may be refused, with no effect, because of a call that takes several steps.
// unfinished has the volumes that an interrupted import or restore may have left half made.
func isExcused(o *operation, batch []*operation, unfinished [volumeCount]bool) bool {
	if o.code == inUse && slices.ContainsFunc(o.volumes(), func(v int) bool { return unfinished[v] }) {
		return true
	}
	return slices.ContainsFunc(batch, func(other *operation) bool {
		sharesVolume := slices.ContainsFunc(o.volumes(), func(v int) bool { return slices.Contains(other.volumes(), v) })
		changesSnapshot := (other.verb == takeSnapshot || other.verb == removeSnapshot) && other.snapshot == o.snapshot
		switch {
		case other == o:
			return false
		case o.verb == rollBack: // it gives up if the volume is used, or the snapshot replaced, while it copies
			return o.code == inUse && (sharesVolume || changesSnapshot) || o.code == conflict && changesSnapshot
		case o.code == unavailable: // a copy gives up on a source that keeps changing
			return (o.verb == export || o.verb == backUp) && sharesVolume
		case other.verb == importTar, other.verb == restore: // its volume is in use until it is whole
			return o.code == inUse && sharesVolume
		}
		// With no snapshots, an export or a backup has the volume itself mounted.
		return o.code == inUse && o.verb == remove && !o.node.hasSnapshots() && (other.verb == export || other.verb == backUp) && sharesVolume
	})
}
