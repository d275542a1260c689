package backup

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/driver/host"
)

// stopTime is how long an interrupted restic gets to remove its lock.
const stopTime = 2 * time.Second

// The errors for restic's specific exit statuses.
var (
	errIncomplete   = errors.New("restic could not read every file, so this is no backup")
	errNoRepository = backends.ErrNotFound.Errorf("there is no repository at the pool's backup.repository; the first backup makes it")
	errLocked       = backends.ErrInUse.Errorf("the repository is locked")
)

// command is one run of restic.
type command struct {
	args  []string
	dir   string
	stdin *os.File

	// stdout and onStderr may be nil. onStderr gets each line of standard error, with secrets redacted.
	stdout   io.Writer
	onStderr func(string)

	// isShort marks a command that transfers no volume data. restic would retry a failure for a quarter of an hour, so
	// it is stopped once the pool's timeout has passed since its first error.
	isShort bool
}

// message is one line of restic's JSON output.
type message struct {
	Type    string `json:"message_type"`
	Message string `json:"message"`
	Item    string `json:"item"`
	Error   struct {
		Message string `json:"message"`
	} `json:"error"`

	BytesDone     int64  `json:"bytes_done"`
	BytesRestored int64  `json:"bytes_restored"`
	SnapshotID    string `json:"snapshot_id"`
	DataAdded     int64  `json:"data_added"`
	FilesNew      int64  `json:"files_new"`
	FilesChanged  int64  `json:"files_changed"`
}

// lines is a writer that calls each for every complete line.
type lines struct {
	each func([]byte)
	rest []byte
}

func (l *lines) Write(output []byte) (int, error) {
	l.rest = append(l.rest, output...)
	for end := bytes.IndexByte(l.rest, '\n'); end >= 0; end = bytes.IndexByte(l.rest, '\n') {
		l.each(l.rest[:end])
		l.rest = l.rest[end+1:]
	}
	return len(output), nil
}

// messages returns a writer that parses restic's output. It stores the last summary, and passes each status to
// progress, unless that is nil.
func messages(summary *message, progress func(done int64)) io.Writer {
	return &lines{each: func(line []byte) {
		var m message
		_ = json.Unmarshal(line, &m) // a line that is not JSON has no type, and is ignored
		if m.Type == "summary" {
			*summary = m
		} else if m.Type == "status" && progress != nil {
			progress(m.BytesDone + m.BytesRestored)
		}
	}}
}

// errorOutput keeps restic's first error line, which is often the cause, and its last.
type errorOutput struct{ first, last string }

func (c *errorOutput) add(text string) {
	const longest = 400
	if len(text) > longest {
		text = text[:longest/2] + "..." + text[len(text)-longest/2:]
	}
	if c.first == "" {
		c.first = text
	} else {
		c.last = "; " + text
	}
}

func (c errorOutput) String() string { return c.first + c.last }

func plainText(line []byte) string {
	var m message
	if json.Unmarshal(line, &m) != nil {
		return string(line)
	}
	if m.Item != "" {
		return m.Item + ": " + m.Error.Message
	}
	return m.Message + m.Error.Message
}

func (r *Repository) run(ctx context.Context, c command) error {
	running, stop := context.WithCancel(ctx)
	defer stop()
	cmd := exec.CommandContext(running, r.program, slices.Insert(slices.Clone(c.args), 1, "--json")...)
	if r.dir == "" {
		cmd.Args = slices.Insert(cmd.Args, 1, "--no-cache")
	}
	cmd.Env, cmd.Dir, cmd.Stdout = r.env, c.dir, c.stdout
	if c.stdin != nil {
		if _, err := c.stdin.Seek(0, io.SeekStart); err != nil {
			return err
		}
		cmd.Stdin = c.stdin
	}
	var stderr errorOutput
	var isFull, hasNoBucket bool
	startClock := sync.OnceFunc(func() { time.AfterFunc(r.pool.Timeout, stop) })
	cmd.Stderr = &lines{each: func(line []byte) {
		text := strings.Join(strings.Fields(r.redact(plainText(line))), " ")
		if text == "" || running.Err() != nil {
			return
		}
		stderr.add(text)
		isFull = isFull || strings.Contains(text, unix.ENOSPC.Error()) || strings.Contains(text, unix.EDQUOT.Error())
		if c.onStderr != nil {
			c.onStderr(text)
		}
		// restic retries this S3 error as transient, although it means that there is no repository: `restic init`
		// creates the bucket.
		if strings.HasPrefix(text, "Stat(<config/>)") && strings.Contains(text, "The specified bucket does not exist") {
			hasNoBucket = true
			stop()
		}
		if c.isShort {
			startClock()
		}
	}}
	// With no controlling terminal, neither restic nor its ssh can prompt for a password.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: unix.SIGKILL}
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(unix.SIGINT) }, stopTime
	runtime.LockOSThread() // Pdeathsig fires when the parent thread ends, not the process
	defer runtime.UnlockOSThread()

	const incomplete, noRepository, locked, wrongPassword = 3, 10, 11, 12
	err := cmd.Run()
	switch status := host.ExitStatus(err); {
	case errors.Is(err, exec.ErrWaitDelay):
		return backends.ErrUnavailable.Errorf("restic %s ended, but not all of its output could be read in the next %s; try again when the node is less busy", c.args[0], stopTime)
	case cmd.ProcessState != nil && cmd.ProcessState.Success():
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("restic did not finish: %w", ctx.Err())
	case status == noRepository, hasNoBucket:
		return errNoRepository
	case running.Err() != nil:
		return backends.ErrUnavailable.Errorf("the repository has kept failing for %s: %s", r.pool.Timeout, stderr)
	case status == incomplete && c.args[0] == "backup":
		return fmt.Errorf("%w: %s", errIncomplete, stderr)
	case status == locked:
		return fmt.Errorf("%w: %s", errLocked, stderr)
	case status == wrongPassword:
		return backends.ErrDenied.Errorf("the password in the pool's backup.passwordFile does not open the repository")
	case isFull:
		return backends.ErrNoSpace.Errorf("restic %s failed: %s", c.args[0], stderr)
	}
	return fmt.Errorf("restic %s failed (%w): %s", c.args[0], err, stderr)
}
