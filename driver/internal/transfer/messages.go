// Package transfer copies a volume that is in use to a new one, between two runs of the driver.
//
// Each has the other at the far end of its standard input and output, which carry
// frames: see [Link]. Whoever starts them puts a Job before those on each one's input,
// later tells the sender that the workload has stopped, and reads [Event]s from their standard error.
package transfer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
)

// version changes with anything that the two sides must agree on, checksums included.
const version = 1

// Step is what a Message or an Event is about.
type Step string

// The steps that concern whoever starts the two.
const (
	Start   Step = "start"
	Stopped Step = "stopped"

	Listening Step = "listening"
	Copying   Step = "copying"
	Copied    Step = "copied"
	Done      Step = "done"
	Failed    Step = "failed"
)

// The steps between the sender and the receiver.
const (
	opened   Step = "opened"
	ready    Step = "ready"
	unpacked Step = "unpacked"
	flushed  Step = "flushed"
	verified Step = "verified"
	accepted Step = "accepted"
)

// Message is all on a Link that is not a stream.
type Message struct {
	Version int  `json:"version"`
	Step    Step `json:"step"`

	Job         Job   `json:"job,omitzero"`
	Peer        Peer  `json:"peer,omitzero"`
	BlockLength int64 `json:"blockLength,omitempty"`
}

// Job is what to copy.
type Job struct {
	// Volume or else Dir is the source. A receiver is told of Dir if that is on its own node.
	Volume string `json:"volume,omitempty"`
	Dir    string `json:"dir,omitempty"`

	// Options are provision's, for the receiver.
	Options map[string]string `json:"options,omitempty"`

	// Progress asks the sender for Copying events.
	Progress bool `json:"progress,omitempty"`
}

// Peer is for the program that connects a driver to the other's node. It never reaches a driver.
type Peer struct {
	// Address is where the receiver listens.
	Address string `json:"address"`

	// OwnKey is private, and PeerKey is public.
	OwnKey  []byte `json:"ownKey"`
	PeerKey []byte `json:"peerKey"`
}

// Event is a line of JSON on standard error.
type Event struct {
	Step Step `json:"step"`

	// Address is for Listening.
	Address string `json:"address,omitempty"`

	// Bytes have been sent in the first pass, of about Total if that is known, and ChangedBytes in the last.
	Bytes        int64 `json:"bytes,omitempty"`
	Total        int64 `json:"total,omitempty"`
	ChangedBytes int64 `json:"changedBytes,omitempty"`

	// Notes, and the receiver's Volume, are for Done.
	Notes  []string     `json:"notes,omitempty"`
	Volume *flex.Volume `json:"volume,omitempty"`

	// These are for Failed. IsCutOff is set if the cause lies elsewhere.
	Code     flex.Code `json:"code,omitempty"`
	Message  string    `json:"message,omitempty"`
	IsCutOff bool      `json:"isCutOff,omitempty"`
}

// Report writes the event. If nobody reads it, the link fails too.
func (e Event) Report(w io.Writer) { _ = json.NewEncoder(w).Encode(e) }

// Failure returns the event for an error.
func Failure(err error) Event {
	reply := flex.FailureOf(err)
	return Event{Step: Failed, Code: reply.Code, Message: reply.Message, IsCutOff: errors.Is(err, ErrCutOff) || errors.Is(err, context.Canceled)}
}

// notes has the first of the things that were not kept as they were.
type notes struct {
	first []string
	more  int
}

func (n *notes) add(path, problem string) {
	const most, longest = 100, 300
	if len(n.first) == most {
		n.more++
		return
	}
	if len(path) > longest {
		path = "..." + path[len(path)-longest:]
	}
	n.first = append(n.first, fmt.Sprintf(`"%s": %s`, commandline.Printable(path), problem))
}

func (n *notes) list() []string {
	if n.more > 0 {
		return append(n.first, fmt.Sprintf("and %d more such", n.more))
	}
	return n.first
}
