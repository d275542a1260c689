package tunnel

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"stowage/driver/internal/transfer"
)

const bufferSize = 256 << 10

// End is one end of a tunnel. It runs the driver's send or receive, with its standard input and output connected to the
// other node.
type End struct {
	IsReceiver bool

	// Driver returns the driver's command, which must be interrupted when its context ends.
	Driver func(context.Context) *exec.Cmd

	// In and Out are the control link to `kubectl stowage`. If that link is lost, the driver is interrupted.
	In  io.Reader
	Out io.Writer

	// Events receives the tunnel's progress events, and the driver's.
	Events *os.File
}

// Run connects to the other end and runs the driver until it exits. If the driver fails, the error is an
// [exec.ExitError].
func (e End) Run(ctx context.Context) error {
	control, ctx := transfer.NewLink(ctx, e.In, e.Out)
	start, err := control.Expect(transfer.Start)
	if err != nil {
		return err
	}
	conn, err := e.connect(ctx, start.Peer)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // the drivers have already told each other the outcome

	driver := e.Driver(ctx)
	driver.Stderr = e.Events
	stdin, stdout, err := startWithSockets(driver)
	if err != nil {
		return err
	}
	// The goroutines below ignore errors. After any failure the driver finds its input or output closed, and reports
	// that.
	go func() {
		defer stdin.Close()
		if _, err := stdin.Write(transfer.Message{Step: transfer.Start, Job: start.Job}.Encode()); err != nil {
			return
		}
		if e.IsReceiver {
			copyStream(stdin, conn)
		} else {
			_ = transfer.Forward(stdin, conn)
		}
	}()
	go func() {
		if m, err := control.Expect(transfer.Stopped); err == nil {
			_, _ = stdin.Write(m.Encode())
		}
	}()
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		copyStream(conn, stdout)
		stdout.Close()
	}()
	select {
	case <-copied:
	case <-ctx.Done():
	}
	err = driver.Wait()
	if driver.ProcessState.Success() {
		return nil // even if ctx ended after it finished
	}
	return err
}

// startWithSockets starts a command with socket pairs as its standard input and output. Pipes use three times as much
// CPU time.
func startWithSockets(cmd *exec.Cmd) (stdin, stdout *os.File, err error) {
	var ours, its [2]*os.File
	for i := range ours {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return nil, nil, os.NewSyscallError("socketpair", err)
		}
		for _, fd := range pair {
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 4*bufferSize) // a failure only makes the copy slower
		}
		ours[i], its[i] = os.NewFile(uintptr(pair[0]), "driver"), os.NewFile(uintptr(pair[1]), "tunnel")
		defer its[i].Close()
	}
	cmd.Stdin, cmd.Stdout = its[0], its[1]
	return ours[0], ours[1], cmd.Start()
}

func (e End) connect(ctx context.Context, p transfer.Peer) (net.Conn, error) {
	if !e.IsReceiver {
		return dial(ctx, p)
	}
	listener, err := net.Listen("tcp", p.Address)
	if err != nil {
		return nil, fmt.Errorf("cannot listen for the other node; add --relay, which goes through the API server: %w", err)
	}
	transfer.Event{Step: transfer.Listening, Address: listener.Addr().String()}.Report(e.Events)
	return accept(ctx, listener, p)
}

// copyStream copies through one large buffer. It hides ReadFrom and WriteTo, with which an os.File would copy in
// smaller pieces.
func copyStream(to io.Writer, from io.Reader) {
	_, _ = io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, bufferSize))
}
