package archive

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"sync/atomic"

	"stowage/backends"
)

var errTruncated = backends.ErrInvalid.Errorf("the archive is cut off before its end; make or copy it again")

// damaged turns an error from reading an archive into one that says the archive is truncated or damaged. It leaves
// cancellations and I/O errors as they are.
func damaged(err error) error {
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errTruncated
	case err == nil, errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded),
		errors.As(err, new(backends.Failure)), errors.As(err, new(*fs.PathError)):
		return err
	case errors.Is(err, tar.ErrFieldTooLong):
		return backends.ErrInvalid.Errorf("an entry's name and extended attributes take more than the limit of %s", backends.FormatSize(maxHeader))
	}
	return backends.ErrInvalid.Errorf("the archive is damaged, or is not a tar: %w", err)
}

// input reads and decompresses an archive in a goroutine. Files can be written meanwhile, and a blocked read from a
// pipe does not stop a cancelled call from returning.
type input struct {
	ctx         context.Context
	stop        context.CancelFunc
	full, empty chan []byte

	// end is the reason why full was closed: io.EOF, or an error.
	end error

	// rest is the part of buffer that has not been consumed, and offset is its position in the tar.
	buffer, rest []byte
	offset       int64

	source   counter
	progress func(done int64)
}

type counter struct {
	io.Reader
	count atomic.Int64
}

func (c *counter) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	c.count.Add(int64(n))
	return n, err
}

func newInput(ctx context.Context, r io.Reader, progress func(done int64)) *input {
	in := &input{full: make(chan []byte, bufferCount), empty: make(chan []byte, bufferCount), source: counter{Reader: r}, progress: progress}
	in.ctx, in.stop = context.WithCancel(ctx)
	for range bufferCount {
		in.empty <- make([]byte, bufferSize)
	}
	go func() {
		in.end = in.fill()
		close(in.full)
	}()
	return in
}

func (in *input) fill() error {
	r, err := decompress(in.ctx, &in.source)
	if err != nil {
		return damaged(err)
	}
	defer r.Close()
	for err == nil {
		select {
		case <-in.ctx.Done():
			return in.ctx.Err()
		case buffer := <-in.empty:
			var n int
			n, err = r.Read(buffer)
			in.full <- buffer[:n]
		}
	}
	return err
}

// take returns the next bytes: at least one, and at most limit. They are valid until the next call.
func (in *input) take(limit int64) ([]byte, error) {
	for len(in.rest) == 0 {
		if in.buffer != nil {
			in.empty <- in.buffer[:bufferSize]
			in.buffer = nil
		}
		select {
		case <-in.ctx.Done():
			return nil, in.ctx.Err()
		case in.buffer = <-in.full:
		}
		if in.rest = in.buffer; in.buffer == nil {
			return nil, in.end
		}
		in.progress(in.source.count.Load())
	}
	data := in.rest[:min(int64(len(in.rest)), limit)]
	in.rest, in.offset = in.rest[len(data):], in.offset+int64(len(data))
	return data, nil
}

// Read implements io.Reader for archive/tar. It reports the end of the input as truncation, because archive/tar would
// accept io.EOF in place of the end marker.
func (in *input) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	data, err := in.take(int64(len(p)))
	return copy(p, data), damaged(err)
}

// skipPadding advances to the next block boundary.
func (in *input) skipPadding() error {
	for padding(in.offset) > 0 {
		if _, err := in.take(padding(in.offset)); err != nil {
			return damaged(err)
		}
	}
	return nil
}

// finish reads whatever follows the end marker, so that the compressor's trailing checksum is verified.
func (in *input) finish() error {
	for {
		data, err := in.take(pageSize)
		switch {
		case errors.Is(err, io.EOF), isPadding(err):
			return nil
		case err != nil:
			return damaged(err)
		case !bytes.Equal(data, zeroPage[:len(data)]):
			return backends.ErrInvalid.Errorf("the archive has data after its end marker, so it is damaged, is several archives in one, or is not a tar")
		}
	}
}
