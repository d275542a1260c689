package transfer

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"stowage/backends"
)

const (
	heartbeatPeriod = 5 * time.Second

	// maxSilence detects a peer whose machine has died without closing its connections.
	maxSilence = time.Minute

	framesAhead = 2
)

var errSilent = backends.ErrUnavailable.Errorf("nothing has come from the other end of the copy for %s; see whether its machine is up, and try again", maxSilence)

// Link carries messages and streams in both directions, in order. It reads and writes in goroutines, so it notices at
// once when its peer has gone, and no call blocks beyond its context.
type Link struct {
	ctx  context.Context
	fail context.CancelCauseFunc

	incoming, outgoing chan frame
	written            chan struct{}
}

// NewLink returns a link that lasts until ctx ends. It also returns a context that ends when the link fails, with that
// failure as its cause.
func NewLink(ctx context.Context, in io.Reader, out io.Writer) (*Link, context.Context) {
	l := &Link{incoming: make(chan frame, framesAhead), outgoing: make(chan frame), written: make(chan struct{}, 1)}
	l.ctx, l.fail = context.WithCancelCause(ctx)
	go func() { l.fail(l.readAll(in)) }()
	go func() { l.fail(l.writeAll(out)) }()
	return l, l.ctx
}

// GrowPipe enlarges a pipe's buffer to hold several frames, so that its reader and writer can run concurrently.
func GrowPipe(pipe *os.File) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, 4*maxPayload) }) // a failure only makes the copy slower
	}
}

func (l *Link) readAll(in io.Reader) error {
	// Besides those in the channel, one buffer is being filled, and one is in use by the caller.
	buffers := make([]frameBuffer, framesAhead+2)
	silence := time.AfterFunc(maxSilence, func() { l.fail(errSilent) })
	for count := 0; ; silence.Reset(maxSilence) {
		f, err := readFrame(in, &buffers[count%len(buffers)])
		if silence.Stop(); err != nil {
			return err
		}
		if f.kind == heartbeat {
			continue
		}
		select {
		case l.incoming <- f:
			count++
		case <-l.ctx.Done():
			return nil
		}
	}
}

func (l *Link) writeAll(out io.Writer) error {
	for beats := time.Tick(heartbeatPeriod); ; {
		f := frame{kind: heartbeat}
		select {
		case f = <-l.outgoing:
		case <-beats:
		case <-l.ctx.Done():
			return nil
		}
		for _, part := range [][]byte{f.header(), f.payload} {
			if len(part) == 0 {
				continue
			}
			if _, err := out.Write(part); err != nil {
				return ErrDisconnected
			}
		}
		if f.kind != heartbeat {
			l.written <- struct{}{}
		}
	}
}

func (l *Link) write(f frame) error {
	select {
	case l.outgoing <- f:
	case <-l.ctx.Done():
		return context.Cause(l.ctx)
	}
	select {
	case <-l.written:
		return nil
	case <-l.ctx.Done():
		return context.Cause(l.ctx)
	}
}

func (l *Link) read() (frame, error) {
	select {
	case f := <-l.incoming:
		return f, nil
	case <-l.ctx.Done():
		return frame{}, context.Cause(l.ctx)
	}
}

// Send sends a message, and returns once it has been written.
func (l *Link) Send(m Message) error { return l.write(m.frame()) }

// Expect returns the next message, and fails unless it has the given step.
func (l *Link) Expect(step Step) (m Message, err error) {
	f, err := l.read()
	switch {
	case err != nil:
		return m, err
	case f.kind != message || json.Unmarshal(f.payload, &m) != nil:
		return m, errDamaged
	case m.Version != version:
		return m, backends.ErrInvalid.Errorf("this Stowage copies by version %d of the protocol, and another by version %d; use one release for kubectl-stowage and all the agents", version, m.Version)
	case m.Step != step:
		return m, errDamaged
	}
	return m, nil
}

// sendStream sends what write writes as one stream. It sends the end marker only if write succeeds, so that the peer
// cannot take a partial stream for complete.
func (l *Link) sendStream(write func(io.Writer) error) error {
	if err := write(streamWriter{l}); err != nil {
		return err
	}
	return l.write(frame{kind: endOfData})
}

type streamWriter struct{ *Link }

func (w streamWriter) Write(p []byte) (int, error) {
	for part := range slices.Chunk(p, maxPayload) {
		if err := w.write(frame{data, part}); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// stream returns a reader for the next stream, which must be read to its end.
func (l *Link) stream() io.Reader { return &streamReader{link: l} }

type streamReader struct {
	link *Link
	rest frame
}

func (r *streamReader) Read(p []byte) (n int, err error) {
	for len(r.rest.payload) == 0 {
		if r.rest.kind == endOfData {
			return 0, io.EOF
		}
		if r.rest, err = r.link.read(); err != nil {
			return 0, err
		}
		if r.rest.kind != data && r.rest.kind != endOfData {
			return 0, errDamaged
		}
	}
	n = copy(p, r.rest.payload)
	r.rest.payload = r.rest.payload[n:]
	return n, nil
}
