//go:build e2e

package model

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"

	"stowage/tests/internal/harness"
)

// arguments are the driver's, unless the call goes through CSI.
func (o *operation) arguments() []string {
	name, snapshot, dir := volumeName(o.volume), snapshotName(o.snapshot), o.node.dirPath(o.dir)
	named, size := harness.Named(name), fmt.Sprint(o.size, "Mi")
	switch readOnly := strconv.FormatBool(o.readOnly); {
	case o.verb == mountVolume && isStaging(o.dir):
		return []string{"mountdevice", dir, "", harness.Named(name, "readOnly", readOnly)}
	case o.verb == mountVolume:
		return []string{"mount", dir, harness.Named(name, "readOnly", readOnly)}
	case o.verb == unmount && isStaging(o.dir):
		return []string{"unmountdevice", dir}
	}
	args := map[verb][]string{
		write:          {"write", dir},
		provision:      {"provision", harness.Named(name, "size", fmt.Sprint(firstSize, "Mi"))},
		clone:          {"provision", harness.Named(name, "fromVolume", volumeName(o.source))},
		fromSnapshot:   {"provision", harness.Named(name, "fromSnapshot", snapshot)},
		remove:         {"delete", named},
		attach:         {"attach", named, o.node.name},
		detach:         {"detach", name, o.node.name},
		unmount:        {"unmount", dir},
		growStorage:    {"expandvolume", named, "", size, "0"},
		growFilesystem: {"expandfs", named, "", "", size, "0"},
		takeSnapshot:   {"snapshot", "create", name, snapshot},
		removeSnapshot: {"snapshot", "rm", snapshot},
		rollBack:       {"snapshot", "rollback", snapshot},
		export:         {"export", name, o.copy.id},
		exportSnapshot: {"export", "snapshot:" + snapshot, o.copy.id},
		importTar:      {"import", name, o.copy.id, "--size", fmt.Sprint(o.copy.size, "Mi")},
		backUp:         {"backup", "create", name},
		restore:        {"backup", "restore", name, "--from", o.copy.volume, "--id", o.copy.id},
		collect:        {"gc"},
	}[o.verb]
	if o.frontEnd == command {
		args = append(args, "-o", "json")
	}
	return args
}

// call runs on the node, and fills in the result.
func (o *operation) call() {
	switch server := o.node.server; {
	case o.isRelayed():
		o.callThroughRelay()
	case o.frontEnd == csi:
		killed := make(chan struct{})
		if o.fault == killServer {
			time.AfterFunc(time.Duration(o.step)*time.Millisecond, func() { server.kill(); close(killed) })
			defer func() { <-killed }()
		}
		if o.code, o.output = server.call(o); o.code == unavailable && server.wasKilled.Load() {
			o.fault, o.wasHit = killServer, true
		}
	default:
		o.readReply(o.runDriver(o.arguments()))
	}
}

// logLine matches what a command, unlike a verb, may write to standard error.
var logLine = regexp.MustCompile(`(?m)^\d{4}/\d\d/\d\d .*\n`)

// runDriver runs the driver with the operation's fault, and notes whether that came in time.
func (o *operation) runDriver(args []string) (outcome harness.Injection) {
	d, hitFile := o.node.Driver, o.node.Path(fmt.Sprint("hit-", o.id))
	if o.verb == backUp || o.verb == restore {
		d.Argv = []string{harness.Program("stowage")} // the lite build has no backups
	}
	switch o.fault {
	case killDriver:
		outcome = d.InjectKill(o.step, args...)
	case toolFailsLate:
		d = d.With("LATE=true")
		fallthrough
	case toolFails:
		d = d.With("PATH="+d.Path("tools"), "HIT="+hitFile)
		fallthrough
	case "":
		output, err := d.Command(args...).CombinedOutput()
		outcome.Output, outcome.Succeeded = string(output), err == nil
		if os.Remove(hitFile) == nil {
			outcome.At = "a tool"
		}
	default:
		outcome = d.Inject(harness.Fault(o.fault), o.step, args...)
	}
	o.wasHit, o.hitAt = outcome.At != "", outcome.At
	assert.NotContains(d.T, outcome.Output, "a bug in Stowage")
	if o.frontEnd != flexVolume {
		outcome.Output = logLine.ReplaceAllString(outcome.Output, "")
	}
	return outcome
}

// readReply holds the output to the protocol: it is one JSON object, with which the exit status agrees.
func (o *operation) readReply(outcome harness.Injection) {
	var reply struct {
		Code     code
		Kept, ID string
		Size     int
	}
	o.output = strings.TrimSpace(outcome.Output)
	switch err := json.Unmarshal([]byte(o.output), &reply); {
	case o.wasHit && o.fault == killDriver:
		o.code = noReply
	case o.wasHit && o.verb == collect && !outcome.Succeeded: // it reports what it has done, and then the error
		o.code = noReply
	case err != nil || outcome.Succeeded != (reply.Code == success):
		o.code = "malformed"
		o.wasHit = false // no fault excuses that
	default:
		o.code = reply.Code
	}
	for _, undo := range undoSnapshots(o.snapshot) {
		if snapshotName(undo) == reply.Kept {
			o.kept = undo
		}
	}
	if o.verb == backUp {
		o.copy.id, o.copy.size = reply.ID, reply.Size>>20
	}
}
