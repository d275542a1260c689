package archive

import (
	"context"
	"fmt"
	"io"
)

// The archive passes between two goroutines in bufferCount buffers of bufferSize bytes.
const (
	bufferCount = 4
	bufferSize  = 256 << 10
)

// output writes an archive in a goroutine. Files can be read meanwhile, and a blocked write to a pipe does not stop a
// cancelled call from returning.
type output struct {
	ctx         context.Context
	cancel      context.CancelCauseFunc
	full, empty chan []byte
	finished    chan struct{}
	buffer      []byte

	sent     int64
	progress func(done int64)
}

func newOutput(ctx context.Context, w io.WriteCloser, progress func(done int64)) *output {
	o := &output{full: make(chan []byte, bufferCount), empty: make(chan []byte, bufferCount), finished: make(chan struct{}), progress: progress}
	o.ctx, o.cancel = context.WithCancelCause(ctx)
	o.buffer = make([]byte, 0, bufferSize)
	for range bufferCount - 1 {
		o.empty <- make([]byte, 0, bufferSize)
	}
	go func() {
		if err := o.drain(w); err != nil {
			o.cancel(fmt.Errorf("writing the archive: %w", err))
		} else {
			close(o.finished)
		}
	}()
	return o
}

func (o *output) drain(w io.WriteCloser) error {
	for {
		select {
		case <-o.ctx.Done():
			return o.ctx.Err()
		case buffer, more := <-o.full:
			if !more {
				return w.Close()
			}
			if _, err := w.Write(buffer); err != nil {
				return err
			}
			o.empty <- buffer[:0]
		}
	}
}

// space returns a buffer for at least one byte, and at most limit. The caller fills it, and calls used.
func (o *output) space(limit int64) ([]byte, error) {
	if len(o.buffer) == bufferSize {
		o.full <- o.buffer
		o.buffer, o.sent = nil, o.sent+bufferSize
		o.progress(o.sent)
	}
	if o.buffer == nil {
		select {
		case o.buffer = <-o.empty:
		case <-o.ctx.Done():
			return nil, context.Cause(o.ctx)
		}
	}
	free := o.buffer[len(o.buffer):bufferSize]
	return free[:min(int64(len(free)), limit)], nil
}

func (o *output) used(n int) { o.buffer = o.buffer[:len(o.buffer)+n] }

func (o *output) write(data []byte) error {
	for len(data) > 0 {
		space, err := o.space(int64(len(data)))
		if err != nil {
			return err
		}
		o.used(copy(space, data))
		data = data[len(space):]
	}
	return nil
}

func (o *output) zeroes(count int64) error {
	for ; count > pageSize; count -= pageSize {
		if err := o.write(zeroPage[:]); err != nil {
			return err
		}
	}
	return o.write(zeroPage[:count])
}

// finish waits until everything has been written.
func (o *output) finish() error {
	o.full <- o.buffer
	close(o.full)
	select {
	case <-o.finished:
		return nil
	case <-o.ctx.Done():
		return context.Cause(o.ctx)
	}
}

func (o *output) stop() { o.cancel(nil) }
