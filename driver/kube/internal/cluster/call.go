package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"k8s.io/client-go/tools/remotecommand"

	"stowage/driver/flex"
	"stowage/driver/internal/commandline"
	"stowage/driver/internal/managed"
)

// cleanUpTime is how long an interrupted command waits for the driver to remove what it has made.
const cleanUpTime = 30 * time.Second

// refusal is a Failure that a driver has answered with.
type refusal struct {
	code    flex.Code
	message string
}

func (r refusal) Error() string { return r.message }

// call runs a pool's driver on a node for as long as that takes, and decodes the JSON that it prints.
func call[Answer any](ctx context.Context, c *Cluster, node, poolName string, args ...string) (answer Answer, err error) {
	var stdout bytes.Buffer
	complaint, err := c.runDriver(ctx, node, poolName, args, &stdout)
	if ctx.Err() != nil && err != nil {
		return answer, err
	}
	return decode[Answer](node, poolName, stdout.Bytes(), complaint, err)
}

// decode returns the report of a driver that has ended with runErr, or why it failed.
func decode[Answer any](node, poolName string, printed []byte, complaint string, runErr error) (answer Answer, err error) {
	if runErr == nil {
		if err := json.Unmarshal(printed, &answer); err != nil {
			return answer, fmt.Errorf("node %s: the driver's answer was cut off, as when its agent stops: %w", node, err)
		}
		return answer, nil
	}
	var reply flex.Reply
	if json.Unmarshal(printed, &reply) == nil && reply.Message != "" {
		return answer, refusal{reply.Code, managed.ForKubectl(reply.Message, node, poolName)}
	}
	return answer, fmt.Errorf("node %s: %s", node, cmp.Or(complaint, runErr.Error()))
}

// runDriver shows the driver's progress, and returns the rest of its standard error.
// No signal passes through exec, so it interrupts the driver by closing its standard input.
func (c *Cluster) runDriver(ctx context.Context, node, poolName string, args []string, stdout io.Writer) (complaint string, err error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	stdin, input := io.Pipe()
	interrupt := func() { _ = input.Close() } // a pipe's never fails
	defer interrupt()
	patience, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	defer context.AfterFunc(ctx, func() {
		interrupt()
		time.AfterFunc(cleanUpTime, giveUp)
	})()
	stderr := &progressFilter{terminal: os.Stderr}
	command := append([]string{"/stowage-kube", "driver", "--progress=" + strconv.FormatBool(commandline.ShowsProgress()), "--", "--pool=" + poolName}, args...)
	err = c.execWith(patience, node, command, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: stderr})
	switch {
	case patience.Err() != nil:
		return "", fmt.Errorf("interrupted, and the driver on node %s has yet to stop; its agent removes whatever it leaves", node)
	case ctx.Err() != nil && err != nil:
		return "", fmt.Errorf("interrupted: %w", context.Cause(ctx))
	case strings.Contains(stderr.rest.String(), "No help topic"):
		return "", errors.New("its agent is too old for this command; upgrade the installation")
	}
	return strings.TrimSpace(stderr.rest.String()), err
}

// progressFilter passes on each drawing of a progress bar, which runs from a carriage
// return to the code that clears the line, and keeps all else.
type progressFilter struct {
	terminal      io.Writer
	drawing, rest bytes.Buffer
}

func (f *progressFilter) Write(output []byte) (int, error) {
	for _, b := range output {
		if b != '\r' && f.drawing.Len() == 0 {
			f.rest.WriteByte(b)
			continue
		}
		f.drawing.WriteByte(b)
		if text, isWhole := strings.CutSuffix(f.drawing.String()[1:], "\x1b[K"); isWhole {
			commandline.Printf(f.terminal, "\r%s\x1b[K", text)
			f.drawing.Reset()
		} else if b == '\n' {
			_, _ = f.drawing.WriteTo(&f.rest) // it never fails
		}
	}
	return len(output), nil
}

// isFinal reports whether a driver has refused a call outright, and so has made nothing.
func isFinal(err error) bool {
	r, isRefusal := errors.AsType[refusal](err)
	return isRefusal && r.code != flex.Unavailable && r.code != flex.Internal
}
