package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

// A frozen filesystem stays frozen when the process that froze it dies, and its writers then block for ever. So the
// freezing is done by a second process, the thaw guard. It thaws the filesystem when its standard input is closed,
// which also happens if the driver dies, or when its time is up.
const (
	guardName = "stowage-thaw-guard"

	freezeRequest = 0xc0045877 // FIFREEZE
	thawRequest   = 0xc0045878 // FITHAW

	// These are the guard's exit statuses. Zero means that the filesystem stayed frozen until the driver released it.
	guardFailed        = 1
	guardAlreadyFrozen = 3
	guardTimedOut      = 4
)

// WhileFrozen runs op while the filesystem mounted at dir is frozen. It fails if the filesystem was thawed before op
// finished, as it is at ctx's deadline.
func WhileFrozen(ctx context.Context, dir string, op func() error) error {
	root, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	limit := time.Hour
	if deadline, ok := ctx.Deadline(); ok {
		limit = time.Until(deadline)
	}
	var errorText bytes.Buffer
	guard := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{guardName, limit.String()}, Dir: "/", Stderr: &errorText,
		ExtraFiles: append([]*os.File{root}, inherited(ctx)...), SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	releasePipe, inErr := guard.StdinPipe()
	frozen, outErr := guard.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	if err := guard.Start(); err != nil {
		return fmt.Errorf("starting the process that freezes the volume: %w", err)
	}
	if _, readErr := frozen.Read(make([]byte, 1)); readErr == nil {
		Checkpoint("frozen")
		err = op()
	}
	_ = releasePipe.Close()
	switch exit := guard.Wait(); ExitStatus(exit) {
	case 0:
		return err
	case guardAlreadyFrozen:
		return backends.ErrInUse.Errorf("another program has frozen the volume; try again when it has finished, or thaw it with `fsfreeze -u`")
	case guardTimedOut:
		return fmt.Errorf("the volume's writers could be kept waiting no longer: %w", context.DeadlineExceeded)
	default:
		return errors.Join(fmt.Errorf("the volume did not stay frozen (%w): %s", exit, bytes.TrimSpace(errorText.Bytes())), Thaw(dir))
	}
}

// Thaw thaws the filesystem mounted at dir. It succeeds if that is not frozen.
func Thaw(dir string) error {
	root, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := unix.IoctlSetInt(int(root.Fd()), thawRequest, 0); err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("thawing %s: %w", dir, err)
	}
	return nil
}

// IsGuard reports whether WhileFrozen started this process as a thaw guard. The main function of any program that uses
// WhileFrozen must check this first, and if so call Guard and nothing else.
func IsGuard() bool { return len(os.Args) == 2 && os.Args[0] == guardName }

// Guard is the main function of the thaw guard, and returns its exit status.
func Guard() int {
	const root = 3
	signal.Ignore(unix.SIGPIPE, unix.SIGHUP, unix.SIGINT, unix.SIGTERM)
	// Leave the driver's cgroups, so as to survive a kill of all of their processes. If that fails and the guard is
	// killed, the next call or gc thaws the volume.
	_ = leaveCgroups(os.Getpid())
	limit, err := time.ParseDuration(os.Args[1])
	timeUp := time.After(limit)
	if err == nil {
		err = unix.IoctlSetInt(root, freezeRequest, 0)
	}
	if errors.Is(err, unix.EBUSY) {
		return guardAlreadyFrozen
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "freezing:", err)
		return guardFailed
	}
	released := make(chan struct{})
	go func() {
		fmt.Fprintln(os.Stdout)
		_, _ = io.Copy(io.Discard, os.Stdin)
		close(released)
	}()
	status := 0
	select {
	case <-released:
	case <-timeUp:
		status = guardTimedOut
	}
	// This fails if another program has thawed the filesystem meanwhile, in which case the copy is not consistent.
	if err := unix.IoctlSetInt(root, thawRequest, 0); err != nil {
		fmt.Fprintln(os.Stderr, "thawing:", err)
		return guardFailed
	}
	return status
}
