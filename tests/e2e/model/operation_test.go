//go:build e2e

package model

import (
	"fmt"
	"strings"
	"time"

	"stowage/tests/internal/harness"
)

type verb string

const (
	provision      verb = "provision"
	clone          verb = "clone"
	fromSnapshot   verb = "from snapshot"
	remove         verb = "delete"
	attach         verb = "attach"
	detach         verb = "detach"
	mountVolume    verb = "mount"
	unmount        verb = "unmount"
	growStorage    verb = "expandvolume"
	growFilesystem verb = "expandfs"
	takeSnapshot   verb = "snapshot"
	removeSnapshot verb = "snapshot rm"
	rollBack       verb = "rollback"
	export         verb = "export"
	exportSnapshot verb = "export snapshot"
	importTar      verb = "import"
	backUp         verb = "backup"
	restore        verb = "restore"
	collect        verb = "gc"

	// write is a pod's, and the only operation that is not a call.
	write verb = "write"
)

type frontEnd string

const (
	flexVolume frontEnd = "FlexVolume"
	csi        frontEnd = "CSI"
	command    frontEnd = "command"
)

// fault is one of these, or else a harness.Fault.
type fault string

const (
	killDriver    fault = "driver killed"
	killServer    fault = "CSI server killed"
	toolFails     fault = "tool fails"
	toolFailsLate fault = "tool fails late"
)

var systemCallFaults = []harness.Fault{harness.IOError, harness.NoSpace, harness.ReadOnly, harness.Short}

// portableCopy is an archive or a backup, which either node can read.
type portableCopy struct {
	data

	// id is the archive's path or the backup's ID, and volume is what it was made from.
	id, volume string
	madeOn     *node
}

type operation struct {
	id       int
	node     *node
	verb     verb
	frontEnd frontEnd

	volume, source, snapshot, dir, size int
	readOnly                            bool

	// copy is what an import or a restore reads, or what an export or a backup has written.
	copy portableCopy

	// delay is the wait before it starts, and step says when its fault comes, if it has one.
	delay time.Duration
	fault fault
	step  int

	result
}

type result struct {
	code   code
	output string

	// wasHit is set if the fault came before the call ended, and hitAt may say where.
	wasHit bool
	hitAt  string

	// kept is the snapshot that a rollback says it has made.
	kept int

	isExcused bool
}

// isInterrupted reports whether the call may or may not have had its effect. Even after a fault,
// a success must be true, and so must the answer that something does not exist.
func (o *operation) isInterrupted() bool { return o.wasHit && o.code != success && o.code != notFound }

// volumes returns those that the operation uses.
func (o *operation) volumes() []int {
	switch o.verb {
	case collect, removeSnapshot, exportSnapshot:
		return nil
	case clone:
		return []int{o.volume, o.source}
	default:
		return []int{o.volume}
	}
}

func (o *operation) String() string {
	text := fmt.Sprintf("%d on %s, %s %s: %q", o.id, o.node.name, o.frontEnd, o.arguments(), o.code)
	if o.copy.id != "" {
		text += fmt.Sprintf(", copy %+v", o.copy.data)
	}
	if o.wasHit {
		text += fmt.Sprintf(", after %s at step %d (%s)", o.fault, o.step, o.hitAt)
	}
	if o.code != success {
		text += " " + strings.Join(strings.Fields(o.output), " ")
	}
	return strings.ReplaceAll(text, o.node.Dir+"/", "")
}
