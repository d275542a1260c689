package archive

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"

	"stowage/backends"
)

const (
	// MaxDepth is the limit on the nesting of directories.
	MaxDepth = 1000

	// maxHeader is archive/tar's limit on one entry's pax records, and on its sparse map.
	maxHeader = 1 << 20

	blockSize = 512
)

// Options adjust a Pack, an Unpack or a copy. All are optional.
type Options struct {
	// Compression is what Pack applies. Unpack detects the compression by itself.
	Compression Compression

	// ReadAhead prefetches small files. It helps for a tree that is not in the page cache, such as one that has just
	// been mounted.
	ReadAhead bool

	// Progress is called with the number of bytes that Pack has archived, or that Unpack has read from its source.
	Progress func(done int64)

	// Note is called for each thing that could not be preserved exactly.
	Note func(path, problem string)
}

func (o Options) progress(done int64) {
	if o.Progress != nil {
		o.Progress(done)
	}
}

func (o Options) note(path, problem string) {
	if o.Note != nil {
		o.Note(path, problem)
	}
}

// Totals is the size of a tree. Bytes counts its files' data, without holes.
type Totals struct{ Entries, Bytes int64 }

// Copy copies the contents and attributes of the directory from into the directory to.
func Copy(ctx context.Context, from, to string, o Options) (Totals, error) {
	type note struct{ path, problem string }
	notes, packed := make(chan note), make(chan error, 1)
	reader, writer := io.Pipe()
	go func() {
		_, err := Pack(ctx, from, writer, Options{Note: func(path, problem string) { notes <- note{path, problem} }})
		writer.CloseWithError(err)
		packed <- err
	}()
	var totals Totals
	var err error
	go func() {
		defer close(notes)
		totals, err = Unpack(ctx, reader, to, Options{Progress: o.Progress, Note: func(path, problem string) { notes <- note{path, problem} }})
		_ = reader.Close() // closing a pipe never fails
		if packErr := <-packed; packErr != nil && !errors.Is(packErr, io.ErrClosedPipe) {
			err = packErr
		}
	}()
	for n := range notes {
		o.note(n.path, n.problem)
	}
	return totals, err
}

// quote quotes a path for a message. It shortens a long one at its start, since the end is more informative.
func quote(path string) string {
	const longest = 300
	if len(path) > longest {
		path = "..." + path[len(path)-longest:]
	}
	return strconv.Quote(path)
}

// at prefixes an error with the path at which it happened. It returns nil if err is nil.
func at(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", quote(path), err)
}

var errTooDeep = backends.ErrInvalid.Errorf("it lies more than %d directories deep, which is the limit", MaxDepth)

// padding is the number of zeroes that complete the last block of size bytes.
func padding(size int64) int64 { return -size & (blockSize - 1) }
