package migrate

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"k8s.io/client-go/tools/remotecommand"

	"stowage/driver/internal/transfer"
	"stowage/driver/kube/internal/cluster"
)

// copyEnd is the sender or the receiver of a copy, running in an agent's container.
type copyEnd struct {
	node, pool string

	// Closing stdin makes it clean up and exit.
	stdin  *io.PipeWriter
	stdout *io.PipeReader

	// reached receives its Listening or Copied event.
	reached chan transfer.Event

	// ended is closed once last and err are set.
	ended chan struct{}
	last  transfer.Event
	err   error

	onProgress        func(transfer.Event)
	line, errorOutput bytes.Buffer
}

// startEnd runs a command in the agent's container. Its input is the message first, followed by whatever is written to
// e.stdin. It waits for the command to exit unless ctx ends.
func startEnd(ctx context.Context, c *cluster.Cluster, e *copyEnd, first transfer.Message, command ...string) {
	stdin, toStdin := io.Pipe()
	fromStdout, stdout := io.Pipe()
	e.stdin, e.stdout, e.reached, e.ended = toStdin, fromStdout, make(chan transfer.Event, 1), make(chan struct{})
	go func() {
		events, stderr := io.Pipe()
		ran := make(chan error, 1)
		go func() {
			ran <- c.ExecInAgent(ctx, e.node, command, remotecommand.StreamOptions{
				Stdin: io.MultiReader(bytes.NewReader(first.Encode()), stdin), Stdout: stdout, Stderr: stderr,
			})
			_ = errors.Join(stderr.Close(), stdout.Close(), toStdin.Close()) // closing a pipe never fails
		}()
		_, _ = io.Copy(e, events)
		e.err = e.outcome(<-ran)
		close(e.ended)
	}()
}

// Write parses the command's standard error, which has one JSON event on each line.
func (e *copyEnd) Write(output []byte) (int, error) {
	const maxErrorOutput = 2000
	for part := range bytes.Lines(output) {
		if e.line.Write(part); !bytes.HasSuffix(part, []byte("\n")) {
			break
		}
		var event transfer.Event
		switch err := json.Unmarshal(e.line.Bytes(), &event); {
		case err != nil:
			e.errorOutput.Write(e.line.Bytes()[:min(e.line.Len(), maxErrorOutput-e.errorOutput.Len())])
		case event.Step == transfer.Copying:
			e.onProgress(event)
		case event.Step == transfer.Done, event.Step == transfer.Failed:
			e.last = event
		case len(e.reached) == 0:
			e.reached <- event
		}
		e.line.Reset()
	}
	return len(output), nil
}

// outcome returns the end's result from its last event. runErr alone is not reliable, since an exec whose connection
// breaks can appear to succeed.
func (e *copyEnd) outcome(runErr error) error {
	errorOutput := strings.TrimSpace(e.errorOutput.String())
	switch {
	case e.last.Step == transfer.Done:
		return nil
	case e.last.IsCutOff:
		return fmt.Errorf("node %s: %w", e.node, transfer.ErrDisconnected)
	case e.last.Step == transfer.Failed:
		return fmt.Errorf("node %s: %w", e.node, cluster.NewDriverError(e.last.Code, e.last.Message, e.node, e.pool))
	case strings.Contains(errorOutput, "No help topic"):
		return fmt.Errorf("the agent on node %s is too old to copy a volume; upgrade the installation", e.node)
	case runErr != nil:
		errorOutput = cmp.Or(errorOutput, runErr.Error())
	}
	return fmt.Errorf("the copy has ended early on node %s, as it does if the agent stops, or is too old: %s", e.node, cmp.Or(errorOutput, "the connection was closed"))
}

func (e *copyEnd) stop() {
	_ = e.stdin.Close() // closing a pipe never fails
}
