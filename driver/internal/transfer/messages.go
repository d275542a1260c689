// Package transfer copies a volume that is in use to a new volume, between two runs of the driver: its hidden commands
// send and receive.
//
// Each side's standard input and output are connected to the other's, and carry frames: see [Link]. The program that
// starts them, `kubectl stowage move`, first writes a Job to each one's input. It later tells the sender that the
// workload has stopped, and it reads [Event]s from their standard error.
//
// send.go and receive.go have the two sides of the protocol, which drive an [archive.Source] and an [archive.Replica].
// messages.go has what they say, and link.go and frame.go how it is carried.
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

// version is the protocol's version. It changes with anything that the two sides must agree on, checksums included.
const version = 1

// Step is the type of a Message or an Event.
type Step string

// The steps that the starting program sends or receives.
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

// Message is anything on a Link that is not part of a stream.
type Message struct {
	Version int  `json:"version"`
	Step    Step `json:"step"`

	Job         Job   `json:"job,omitzero"`
	Peer        Peer  `json:"peer,omitzero"`
	BlockLength int64 `json:"blockLength,omitempty"`
}

// Job says what to copy.
type Job struct {
	// Either Volume or Dir is the source. A receiver is given Dir only if that is on its own node, so that it can check
	// it.
	Volume string `json:"volume,omitempty"`
	Dir    string `json:"dir,omitempty"`

	// Options are the provision options with which the receiver creates the new volume.
	Options map[string]string `json:"options,omitempty"`

	// Progress asks the sender for Copying events.
	Progress bool `json:"progress,omitempty"`
}

// Peer configures the tunnel that connects a driver to the other node. It is never passed to a driver.
type Peer struct {
	// Address is where the receiver listens.
	Address string `json:"address"`

	// OwnKey is this end's private key, and PeerKey the other end's public key.
	OwnKey  []byte `json:"ownKey"`
	PeerKey []byte `json:"peerKey"`
}

// Event reports progress or the outcome, as one line of JSON on standard error.
type Event struct {
	Step Step `json:"step"`

	// Address is set for Listening.
	Address string `json:"address,omitempty"`

	// Bytes counts what the first pass has sent, out of about Total if that is known. ChangedBytes counts what the last
	// pass sent.
	Bytes        int64 `json:"bytes,omitempty"`
	Total        int64 `json:"total,omitempty"`
	ChangedBytes int64 `json:"changedBytes,omitempty"`

	// Notes, and the receiver's Volume, are set for Done.
	Notes  []string     `json:"notes,omitempty"`
	Volume *flex.Volume `json:"volume,omitempty"`

	// These are set for Failed. IsCutOff means that this side only lost its connection, so the cause lies elsewhere.
	Code     flex.Code `json:"code,omitempty"`
	Message  string    `json:"message,omitempty"`
	IsCutOff bool      `json:"isCutOff,omitempty"`
}

// Report writes the event. It ignores an error, because if the reader has gone the link fails too.
func (e Event) Report(w io.Writer) { _ = json.NewEncoder(w).Encode(e) }

// Failure returns the event for an error.
func Failure(err error) Event {
	reply := flex.FailureOf(err)
	return Event{Step: Failed, Code: reply.Code, Message: reply.Message, IsCutOff: errors.Is(err, ErrDisconnected) || errors.Is(err, context.Canceled)}
}

// notes collects the first of the things that could not be preserved exactly, and counts the rest.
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
