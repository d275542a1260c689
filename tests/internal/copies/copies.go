// Package copies stands in for the part of `kubectl stowage move` that starts the driver's send and receive, and
// connects them. It implements the protocol independently, so that a change to it without a new version fails a test.
package copies

import (
	"bufio"
	"crypto/ed25519"
	"encoding/binary"
	"encoding/json"
	"hash/crc32"
	"io"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const headerLength = 13

// Job tells the sender or the receiver what to copy.
type Job struct {
	Volume  string            `json:"volume"`
	Dir     string            `json:"dir"`
	Options map[string]string `json:"options"`
}

type peer struct {
	Address string `json:"address"`
	OwnKey  []byte `json:"ownKey"`
	PeerKey []byte `json:"peerKey"`
}

// Message is what the starting program sends to an End.
type Message struct {
	Version int    `json:"version"`
	Step    string `json:"step"`
	Job     Job    `json:"job"`
	Peer    peer   `json:"peer"`
}

// Encode returns the message as a frame.
func (m Message) Encode() []byte {
	payload, _ := json.Marshal(m)
	return frame('m', payload)
}

func frame(kind byte, payload []byte) []byte {
	header := binary.LittleEndian.AppendUint32([]byte{kind}, uint32(len(payload)))
	header = binary.LittleEndian.AppendUint32(header, crc32.ChecksumIEEE(payload))
	return append(binary.LittleEndian.AppendUint32(header, crc32.ChecksumIEEE(header)), payload...)
}

// Event is what an End reports. Its Step is empty if the End died without reporting anything.
type Event struct {
	Step, Code, Message, Address string
	Bytes, ChangedBytes          int64
	Notes                        []string
	IsCutOff                     bool
	Volume                       struct{ Size int64 }
}

// End is a sender or a receiver.
type End struct {
	*exec.Cmd
	In     io.WriteCloser
	out    io.ReadCloser
	events chan Event
}

func start(t testing.TB, cmd *exec.Cmd, job Job, p peer) *End {
	e := &End{Cmd: cmd, events: make(chan Event, 10)}
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	e.In, err = cmd.StdinPipe()
	require.NoError(t, err)
	e.out, err = cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = e.In.Close() })
	_, _ = e.In.Write(Message{1, "start", job, p}.Encode()) // if it has ended, it says why
	go func() {
		defer close(e.events)
		for lines := bufio.NewScanner(stderr); lines.Scan(); {
			var event Event
			if json.Unmarshal(lines.Bytes(), &event) == nil {
				e.events <- event
			} else {
				t.Log(lines.Text())
			}
		}
	}()
	return e
}

// Finish returns the last event, once the process has ended.
func (e *End) Finish() (last Event) {
	for event := range e.events {
		last = event
	}
	_ = e.Wait() // the event tells
	return last
}

// Copy is a copy in progress.
type Copy struct {
	t                testing.TB
	Sender, Receiver *End
}

// Piped connects a send and a receive directly. meddle, if set, may change each frame on its way to the receiver, or
// return nil to drop it.
func Piped(t testing.TB, send, receive *exec.Cmd, from, to Job, meddle func(frame []byte) []byte) Copy {
	c := Copy{t, start(t, send, from, peer{}), start(t, receive, to, peer{})}
	go forward(c.Receiver, c.Sender, meddle)
	go forward(c.Sender, c.Receiver, nil)
	return c
}

func forward(to, from *End, meddle func([]byte) []byte) {
	defer to.In.Close() //nolint:errcheck // a pipe has nothing to flush
	defer from.out.Close()
	for {
		frame := make([]byte, headerLength)
		if _, err := io.ReadFull(from.out, frame); err != nil {
			return
		}
		frame = append(frame, make([]byte, binary.LittleEndian.Uint32(frame[1:]))...)
		if _, err := io.ReadFull(from.out, frame[headerLength:]); err != nil {
			return
		}
		if meddle != nil {
			frame = meddle(frame)
		}
		if _, err := to.In.Write(frame); err != nil {
			return
		}
	}
}

// Tunnelled starts a copy through two `stowage-kube tunnel` commands. ip is the receiver's address.
func Tunnelled(t testing.TB, send, receive *exec.Cmd, from, to Job, ip string) Copy {
	sendersPublic, senders, _ := ed25519.GenerateKey(nil)
	receiversPublic, receivers, _ := ed25519.GenerateKey(nil)
	c := Copy{t: t, Receiver: start(t, receive, to, peer{ip + ":0", receivers, sendersPublic})}
	listening := <-c.Receiver.events
	require.Equal(t, "listening", listening.Step, listening.Message)
	c.Sender = start(t, send, from, peer{listening.Address, senders, receiversPublic})
	for _, e := range []*End{c.Sender, c.Receiver} {
		go func() {
			for range time.Tick(5 * time.Second) {
				if _, err := e.In.Write(frame('h', nil)); err != nil {
					return
				}
			}
		}()
	}
	return c
}

// AwaitFirstPass waits for the first pass, and requires it to succeed.
func (c Copy) AwaitFirstPass() {
	c.t.Helper()
	if event := <-c.Sender.events; event.Step != "copied" {
		require.FailNow(c.t, "the first pass failed", "%+v\n%+v", event, c.Receiver.Finish())
	}
}

// Stop tells the sender that the workload has stopped.
func (c Copy) Stop() { _, _ = c.Sender.In.Write(Message{Version: 1, Step: "stopped"}.Encode()) }

// Finish runs the copy until it succeeds or fails, and returns each side's last event.
func (c Copy) Finish() (sent, received Event) {
	for sent = range c.Sender.events {
		if sent.Step == "copied" {
			c.Stop()
		}
	}
	received = c.Receiver.Finish()
	c.Sender.Finish()
	return sent, received
}

// Complete requires the last pass to succeed, after AwaitFirstPass. It returns the sender's report.
func (c Copy) Complete() Event {
	c.t.Helper()
	c.Stop()
	sent, received := c.Finish()
	require.Equal(c.t, "done done", sent.Step+" "+received.Step, "%+v\n%+v", sent, received)
	return sent
}
