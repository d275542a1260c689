// Package archive turns a directory into a POSIX (pax) tar, and a tar into a
// directory. It keeps owners, modes, modification times, hard and symbolic
// links, devices, FIFOs, extended attributes, ACLs and holes.
//
// Both directions go from one open directory to the next, a name at a time, and
// never follow a symbolic link. So nothing outside the directory is read or
// written, and a path may be of any length. Memory does not grow with the
// number of entries, except that Pack remembers the files that have several names.
//
// An [Original] and a [Replica] use both to copy a directory that is in use, and then
// to bring the copy up to date. They remember a few bytes for each entry.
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
	// MaxDepth is how many directories may lie one inside another.
	MaxDepth = 1000

	// maxHeader is the most that archive/tar reads of one entry's attributes, or of its map of holes.
	maxHeader = 1 << 20

	blockSize = 512
)

// Options are all optional.
type Options struct {
	// Compression is what Pack applies. Unpack finds it out.
	Compression Compression

	// ReadAhead is for a tree that is not in the page cache, as one that has just been mounted is not.
	ReadAhead bool

	// Progress is told how many bytes Pack has archived, or Unpack has taken from its source.
	Progress func(done int64)

	// Note is told of each thing that has not been kept as it was.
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

// Totals counts a tree. Bytes is its files' data, without their holes.
type Totals struct{ Entries, Bytes int64 }

// Copy gives the directory to the content and the attributes of the directory from.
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
		_ = reader.Close() // it never fails
		if packErr := <-packed; packErr != nil && !errors.Is(packErr, io.ErrClosedPipe) {
			err = packErr
		}
	}()
	for n := range notes {
		o.note(n.path, n.problem)
	}
	return totals, err
}

// quote shortens a path from its start, since the end says most.
func quote(path string) string {
	const longest = 300
	if len(path) > longest {
		path = "..." + path[len(path)-longest:]
	}
	return strconv.Quote(path)
}

// at says where an error happened.
func at(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", quote(path), err)
}

var errTooDeep = backends.ErrInvalid.Errorf("it lies more than %d directories deep, which is the limit", MaxDepth)

// padding is the number of zeroes that complete the last block of size bytes.
func padding(size int64) int64 { return -size & (blockSize - 1) }
