package agent

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"stowage/driver/flex"
)

const (
	lingerTime   = 5 * time.Second
	maxComplaint = 500
)

// Command prepares a run of a program, inside root if that is set.
func Command(ctx context.Context, root, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	if root != "" {
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Chroot: root}
	}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = lingerTime
	return cmd
}

// Ask runs a command that prints JSON, and decodes that, even if it fails.
func Ask[Answer any](cmd *exec.Cmd) (answer Answer, err error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	runErr := cmd.Run()
	if cmd.ProcessState != nil && cmd.ProcessState.Success() {
		runErr = nil // even if it left a child that holds its output
	}
	if err = cmp.Or(runErr, json.Unmarshal(stdout.Bytes(), &answer)); err == nil {
		return answer, nil
	}
	var failure flex.Reply
	if json.Unmarshal(stdout.Bytes(), &failure) == nil && failure.Message != "" {
		return answer, errors.New(failure.Message)
	}
	said := strings.Join(strings.Fields(stderr.String()+" "+stdout.String()), " ")
	return answer, fmt.Errorf("%w, having printed %q", err, said[:min(len(said), maxComplaint)])
}
