package migrate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"time"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/internal/transfer"
	"stowage/driver/kube/internal/cluster"
	"stowage/driver/kube/internal/tunnel"
)

// copyEndTime is how long a failed copy waits for its sender and receiver to clean up.
const copyEndTime = 30 * time.Second

// copySource is either a Stowage volume, named by Pool and Volume, or a directory of the node, named by Dir. For a
// directory, Pool is any pool on the node, whose driver does the reading.
type copySource struct{ Node, Pool, Volume, Dir string }

type copyRequest struct {
	From copySource

	// Node, Pool and Volume name the destination volume. Options are the provision options with which it is created.
	Node, Pool, Volume string
	Options            map[string]string

	// Relay sends the data through the API server, unless the source and the destination are on the same node.
	Relay bool

	// Progress is the terminal on which to draw progress, or nil.
	Progress io.Writer
}

type copyResult struct {
	Volume flex.Volume

	// Bytes were sent in the first pass, while the source was in use, and ChangedBytes in the final pass.
	Bytes, ChangedBytes int64

	// Notes name the files that were not copied.
	Notes []string
}

// copyVolume copies the source to a new volume. It makes a first pass while the source is in use, and then calls
// awaitStop, which must return only when the workload has stopped and cannot restart. It then sends the changes and
// verifies the copy. The new volume exists, complete and durable, only if all of that succeeded.
//
// If this process dies at the very end, the volume may exist without anyone having been told. A volume is never
// overwritten, so the next copy to that name fails with the code Conflict. A copy that finds an earlier one still
// cleaning up waits for it.
func copyVolume(ctx context.Context, c *cluster.Cluster, r copyRequest, awaitStop func(context.Context) error) (copyResult, error) {
	// The sender and the receiver must outlive ctx, so that they can clean up.
	cleanupCtx, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	v := &volumeCopy{Cluster: c, copyRequest: r, cleanupCtx: cleanupCtx}
	running, fail := context.WithCancelCause(ctx)
	v.fail = fail
	defer fail(nil)
	defer v.draw("")

	err := v.run(running, awaitStop)
	if running.Err() != nil {
		err = context.Cause(running)
	}
	defer time.AfterFunc(copyEndTime, giveUp).Stop()
	ends := slices.DeleteFunc([]*copyEnd{v.sender, v.receiver}, func(e *copyEnd) bool { return e == nil })
	for _, e := range ends {
		e.stop()
	}
	for _, e := range ends {
		<-e.ended
		if errors.Is(err, transfer.ErrDisconnected) && e.err != nil && !e.last.IsCutOff {
			err = e.err // report the cause, not the other end's lost connection
		}
	}
	if v.receiver != nil && v.receiver.err == nil && v.receiver.last.Volume != nil {
		sent, received := v.sender.last, v.receiver.last
		return copyResult{*received.Volume, v.bytes, sent.ChangedBytes, append(sent.Notes, received.Notes...)}, nil
	}
	return copyResult{}, err
}

// volumeCopy is the state of one call of copyVolume.
type volumeCopy struct {
	*cluster.Cluster
	copyRequest
	cleanupCtx context.Context
	fail       context.CancelCauseFunc

	sender, receiver *copyEnd
	tellSender       func(transfer.Message) error
	bytes            int64
}

func (v *volumeCopy) run(ctx context.Context, awaitStop func(context.Context) error) error {
	send := transfer.Job{Volume: v.From.Volume, Dir: v.From.Dir, Progress: v.Progress != nil}
	receive := transfer.Job{Options: map[string]string{}}
	maps.Copy(receive.Options, v.Options)
	receive.Options[flex.NameKey] = v.Volume
	isLocal := v.From.Node == v.copyRequest.Node
	if isLocal {
		receive.Dir = v.From.Dir
	}
	if v.Relay && !isLocal {
		v.startRelayed(send, receive)
	} else if err := v.startDirect(ctx, send, receive, isLocal); err != nil {
		return err
	}

	copied, err := reachedBy(ctx, v.sender)
	if err != nil {
		return err
	}
	v.bytes = copied.Bytes
	v.draw("")
	if err := awaitStop(ctx); err != nil {
		return err
	}
	v.draw("sending the changes, and verifying")
	if err := v.tellSender(transfer.Message{Step: transfer.Stopped}); err != nil {
		return transfer.ErrDisconnected
	}
	for _, e := range []*copyEnd{v.sender, v.receiver} {
		select {
		case <-e.ended:
		case <-ctx.Done():
			return ctx.Err()
		}
		if e.err != nil {
			return e.err
		}
	}
	return nil
}

func reachedBy(ctx context.Context, e *copyEnd) (transfer.Event, error) {
	select {
	case event := <-e.reached:
		return event, nil
	case <-ctx.Done():
		return transfer.Event{}, ctx.Err()
	}
}

// start starts the sender or the receiver, and fails the whole copy if that fails.
func (v *volumeCopy) start(node, poolName string, first transfer.Message, command ...string) *copyEnd {
	e := &copyEnd{node: node, pool: poolName, onProgress: v.showProgress}
	first.Step = transfer.Start
	startEnd(v.cleanupCtx, v.Cluster, e, first, command...)
	go func() {
		if <-e.ended; e.err != nil {
			v.fail(e.err)
		}
	}()
	return e
}

// startRelayed runs the driver's send and receive, and forwards their frames through this process.
func (v *volumeCopy) startRelayed(send, receive transfer.Job) {
	to := v.copyRequest
	sender := v.start(v.From.Node, v.From.Pool, transfer.Message{Job: send}, "/stowage", "--pool="+v.From.Pool, "send")
	receiver := v.start(to.Node, to.Pool, transfer.Message{Job: receive}, "/stowage", "--pool="+to.Pool, "receive")
	for from, to := range map[*copyEnd]*copyEnd{sender: receiver, receiver: sender} {
		go func() {
			if err := transfer.Forward(to.stdin, from.stdout); !errors.Is(err, transfer.ErrDisconnected) {
				v.fail(fmt.Errorf("the agent on node %s is too old to copy a volume, or else %w", from.node, err))
			}
			_ = to.stdin.Close() // closing a pipe never fails
			_, _ = io.Copy(io.Discard, from.stdout)
		}()
	}
	v.sender, v.receiver = sender, receiver
	v.tellSender = func(m transfer.Message) error {
		_, err := sender.stdin.Write(m.Encode())
		return err
	}
}

// startDirect runs a tunnel on each node. The receiver listens first, and the sender connects to it.
func (v *volumeCopy) startDirect(ctx context.Context, send, receive transfer.Job, isLocal bool) error {
	to := v.copyRequest
	dialer, listener := tunnel.NewPeers()
	// An agent uses the host's network only if it has a shared pool. In either case its pod IP reaches it.
	host := "127.0.0.1"
	if pod := v.Agents[to.Node]; pod != nil && pod.Status.PodIP != "" && !isLocal {
		host = pod.Status.PodIP
	} else if !isLocal {
		return fmt.Errorf("node %s has no running agent; `kubectl get pods -n %s -o wide` shows where they run", to.Node, v.AgentNamespace)
	}
	listener.Address = net.JoinHostPort(host, "0")
	v.receiver = v.start(to.Node, to.Pool, transfer.Message{Job: receive, Peer: listener}, "/stowage-kube", "tunnel", "--pool="+to.Pool, "receive")
	v.watch(v.receiver)
	listening, err := reachedBy(ctx, v.receiver)
	if err != nil {
		return err
	}
	dialer.Address = listening.Address
	v.sender = v.start(v.From.Node, v.From.Pool, transfer.Message{Job: send, Peer: dialer}, "/stowage-kube", "tunnel", "--pool="+v.From.Pool, "send")
	v.tellSender = v.watch(v.sender).Send
	return nil
}

// watch exchanges heartbeats with a tunnel, so that each side notices if the other's machine disappears.
func (v *volumeCopy) watch(e *copyEnd) *transfer.Link {
	link, linked := transfer.NewLink(v.cleanupCtx, e.stdout, e.stdin)
	context.AfterFunc(linked, func() {
		if err := context.Cause(linked); !errors.Is(err, transfer.ErrDisconnected) { // after ErrDisconnected, the end itself reports the cause
			v.fail(fmt.Errorf("node %s: %w", e.node, err))
		}
		_, _ = io.Copy(io.Discard, e.stdout)
	})
	return link
}

func (v *volumeCopy) showProgress(e transfer.Event) {
	text := "copying: " + backends.FormatSize(e.Bytes)
	if e.Total > e.Bytes {
		text += " of " + backends.FormatSize(e.Total)
	}
	v.draw(text)
}

func (v *volumeCopy) draw(text string) {
	if v.Progress != nil {
		fmt.Fprintf(v.Progress, "\r%s\x1b[K", text)
	}
}
