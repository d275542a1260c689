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

// cleanUpTime is how long an interrupted command waits for the driver to remove what it has created.
const cleanUpTime = 30 * time.Second

// driverError is a failure that a driver reported in its reply, as opposed to a failure to reach the driver.
type driverError struct {
	code    flex.Code
	message string
}

func (r driverError) Error() string { return r.message }

// Call runs a pool's driver on a node, with no timeout, and decodes the JSON that it prints.
func Call[Answer any](ctx context.Context, c *Cluster, node, poolName string, args ...string) (answer Answer, err error) {
	var stdout bytes.Buffer
	errorOutput, err := c.RunDriver(ctx, node, poolName, args, &stdout)
	if ctx.Err() != nil && err != nil {
		return answer, err
	}
	return Decode[Answer](node, poolName, stdout.Bytes(), errorOutput, err)
}

// Decode returns the decoded output of a driver that has exited with runErr, or the reason why it failed.
func Decode[Answer any](node, poolName string, printed []byte, errorOutput string, runErr error) (answer Answer, err error) {
	if runErr == nil {
		if err := json.Unmarshal(printed, &answer); err != nil {
			return answer, fmt.Errorf("node %s: the driver's output was truncated, as when its agent stops: %w", node, err)
		}
		return answer, nil
	}
	var reply flex.Reply
	if json.Unmarshal(printed, &reply) == nil && reply.Message != "" {
		return answer, NewDriverError(reply.Code, reply.Message, node, poolName)
	}
	return answer, fmt.Errorf("node %s: %s", node, cmp.Or(errorOutput, runErr.Error()))
}

// RunDriver runs a pool's driver on a node. It shows the driver's progress bar, and returns the rest of its standard
// error. pods/exec cannot send signals, so when ctx ends it interrupts the driver by closing its standard input.
func (c *Cluster) RunDriver(ctx context.Context, node, poolName string, args []string, stdout io.Writer) (errorOutput string, err error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	stdin, input := io.Pipe()
	interrupt := func() { _ = input.Close() } // closing a pipe never fails
	defer interrupt()
	cleanupCtx, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	defer context.AfterFunc(ctx, func() {
		interrupt()
		time.AfterFunc(cleanUpTime, giveUp)
	})()
	stderr := &progressFilter{terminal: os.Stderr}
	command := append([]string{"/stowage-kube", "driver", "--progress=" + strconv.FormatBool(commandline.ShowsProgress()), "--", "--pool=" + poolName}, args...)
	err = c.ExecInAgent(cleanupCtx, node, command, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: stderr})
	switch {
	case cleanupCtx.Err() != nil:
		return "", fmt.Errorf("interrupted, and the driver on node %s has yet to stop; its agent removes whatever it leaves", node)
	case ctx.Err() != nil && err != nil:
		return "", fmt.Errorf("interrupted: %w", context.Cause(ctx))
	case strings.Contains(stderr.rest.String(), "No help topic"):
		return "", errors.New("its agent is too old for this command; upgrade the installation")
	}
	return strings.TrimSpace(stderr.rest.String()), err
}

// progressFilter separates a progress bar from other output. Each redraw, from a carriage return to the escape code
// that clears the line, goes to the terminal. Everything else is collected in rest.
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
			_, _ = f.drawing.WriteTo(&f.rest) // writing to a buffer never fails
		}
	}
	return len(output), nil
}

// IsFinal reports whether a driver has definitely refused a call, and so has created nothing.
func IsFinal(err error) bool {
	r, isRefusal := errors.AsType[driverError](err)
	return isRefusal && r.code != flex.Unavailable && r.code != flex.Internal
}

// HasCode reports whether err is a driver's failure with the given code.
func HasCode(err error, code flex.Code) bool {
	failure, isDrivers := errors.AsType[driverError](err)
	return isDrivers && failure.code == code
}

// NewDriverError returns the error for a failure that a pool's driver reported. It rewrites the commands that the message
// suggests so that they work from kubectl.
func NewDriverError(code flex.Code, message, node, poolName string) error {
	return driverError{code, managed.ForKubectl(message, node, poolName)}
}
