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
	waitDelay       = 5 * time.Second
	maxQuotedOutput = 500
)

// Command returns the command to run a program, chrooted into root if that is not empty. Cancelling ctx sends SIGTERM.
func Command(ctx context.Context, root, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	if root != "" {
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Chroot: root}
	}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = waitDelay
	return cmd
}

// RunJSON runs a command and decodes the JSON that it prints. If the command fails, the result still holds whatever
// could be decoded.
func RunJSON[Answer any](cmd *exec.Cmd) (answer Answer, err error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	runErr := cmd.Run()
	if cmd.ProcessState != nil && cmd.ProcessState.Success() {
		runErr = nil // even if a child process still holds its output open
	}
	if err = cmp.Or(runErr, json.Unmarshal(stdout.Bytes(), &answer)); err == nil {
		return answer, nil
	}
	var failure flex.Reply
	if json.Unmarshal(stdout.Bytes(), &failure) == nil && failure.Message != "" {
		return answer, errors.New(failure.Message)
	}
	output := strings.Join(strings.Fields(stderr.String()+" "+stdout.String()), " ")
	return answer, fmt.Errorf("%w, having printed %q", err, output[:min(len(output), maxQuotedOutput)])
}
