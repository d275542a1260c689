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

	// maxSilence is for a peer whose machine has gone without closing its connections.
	maxSilence = time.Minute

	framesAhead = 2
)

var errSilent = backends.ErrUnavailable.Errorf("nothing has come from the other end of the copy for %s; see whether its machine is up, and try again", maxSilence)

// Link carries messages and streams both ways, in order. It reads and writes in the
// background, so it notices at once that its peer has gone, and no call outlasts its context.
type Link struct {
	ctx  context.Context
	fail context.CancelCauseFunc

	incoming, outgoing chan frame
	written            chan struct{}
}

// NewLink also returns a context that ends when the link fails, with that as its cause. The link ends with ctx.
func NewLink(ctx context.Context, in io.Reader, out io.Writer) (*Link, context.Context) {
	l := &Link{incoming: make(chan frame, framesAhead), outgoing: make(chan frame), written: make(chan struct{}, 1)}
	l.ctx, l.fail = context.WithCancelCause(ctx)
	go func() { l.fail(l.readAll(in)) }()
	go func() { l.fail(l.writeAll(out)) }()
	return l, l.ctx
}

// Widen lets a pipe hold several frames, so that its two ends need not take turns.
func Widen(pipe *os.File) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, 4*maxPayload) }) // without it, it is only slower
	}
}

func (l *Link) readAll(in io.Reader) error {
	// One is being filled, and one is with the caller.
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
				return ErrCutOff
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

// Send returns once the message is written.
func (l *Link) Send(m Message) error { return l.write(m.frame()) }

// Expect returns the next message, and fails unless it is of this step.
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

// sendStream ends the stream only if write succeeds.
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

// stream returns the next one, which must be read to its end.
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
