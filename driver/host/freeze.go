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

// A frozen filesystem stays frozen when the process that froze it dies, and
// its writers then wait for ever. So a second process, the guard, does the
// freezing, and thaws when the first lets go, dies or runs out of time.
const (
	guardName = "stowage-thaw-guard"

	freezeRequest = 0xc0045877 // FIFREEZE
	thawRequest   = 0xc0045878 // FITHAW

	// The guard's exit statuses, other than 0 for having held on until it was told.
	guardFailed  = 1
	guardRefused = 3
	guardGaveUp  = 4
)

// WhileFrozen runs op while the filesystem mounted at dir is flushed and takes
// no writes. It fails if that did not last until op had finished.
func WhileFrozen(ctx context.Context, dir string, op func() error) error {
	top, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer top.Close()
	limit := time.Hour
	if deadline, ok := ctx.Deadline(); ok {
		limit = time.Until(deadline)
	}
	var complaint bytes.Buffer
	guard := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{guardName, limit.String()}, Dir: "/", Stderr: &complaint,
		ExtraFiles: append([]*os.File{top}, inherited(ctx)...), SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	releasePipe, inErr := guard.StdinPipe()
	frozen, outErr := guard.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	if err := guard.Start(); err != nil {
		return fmt.Errorf("starting the process that freezes the volume: %w", err)
	}
	if _, unfrozen := frozen.Read(make([]byte, 1)); unfrozen == nil {
		Checkpoint("frozen")
		err = op()
	}
	_ = releasePipe.Close()
	switch exit := guard.Wait(); ExitStatus(exit) {
	case 0:
		return err
	case guardRefused:
		return backends.ErrInUse.Errorf("another program has frozen the volume; try again when it has finished, or thaw it with `fsfreeze -u`")
	case guardGaveUp:
		return fmt.Errorf("the volume's writers could be kept waiting no longer: %w", context.DeadlineExceeded)
	default:
		return errors.Join(fmt.Errorf("the volume did not stay frozen (%w): %s", exit, bytes.TrimSpace(complaint.Bytes())), Thaw(dir))
	}
}

// Thaw succeeds for a filesystem that is not frozen.
func Thaw(dir string) error {
	top, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer top.Close()
	if err := unix.IoctlSetInt(int(top.Fd()), thawRequest, 0); err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("thawing %s: %w", dir, err)
	}
	return nil
}

// IsGuard reports whether WhileFrozen started this process. A program that can
// reach WhileFrozen must then call Guard, and nothing else.
func IsGuard() bool { return len(os.Args) == 2 && os.Args[0] == guardName }

// Guard is the guard's whole life, and returns its exit status.
func Guard() int {
	const top = 3
	signal.Ignore(unix.SIGPIPE, unix.SIGHUP, unix.SIGINT, unix.SIGTERM)
	// Whatever kills the driver's whole cgroup is not to reach us. Failing that, gc thaws.
	_ = leaveCgroups(os.Getpid())
	limit, err := time.ParseDuration(os.Args[1])
	timeUp := time.After(limit)
	if err == nil {
		err = unix.IoctlSetInt(top, freezeRequest, 0)
	}
	if errors.Is(err, unix.EBUSY) {
		return guardRefused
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
		status = guardGaveUp
	}
	// This fails if somebody else has thawed it meanwhile, which spoils the copy.
	if err := unix.IoctlSetInt(top, thawRequest, 0); err != nil {
		fmt.Fprintln(os.Stderr, "thawing:", err)
		return guardFailed
	}
	return status
}
