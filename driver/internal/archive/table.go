package archive

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// table is a map keyed by checksums. It must be filled, then sorted, and only then read. Its rows are outside Go's
// heap, where slice growth and the garbage collector's headroom would double their size.
type table[Value uint64 | struct{}] struct {
	memory []byte
	rows   []row[Value]

	// starts indexes the rows by the first indexBits bits of their keys.
	starts [1<<indexBits + 1]int
}

const indexBits = 12

type row[Value any] struct {
	value Value
	key   uint64
}

func (t *table[Value]) add(key uint64, value Value) (err error) {
	if len(t.rows) == cap(t.rows) {
		var memory []byte
		if t.memory == nil {
			memory, err = unix.Mmap(-1, 0, bufferSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		} else {
			memory, err = unix.Mremap(t.memory, len(t.memory)+bufferSize, unix.MREMAP_MAYMOVE)
		}
		if err != nil {
			return fmt.Errorf("making room for checksums: %w", err)
		}
		all := unsafe.Slice((*row[Value])(unsafe.Pointer(&memory[0])), uintptr(len(memory))/unsafe.Sizeof(row[Value]{}))
		t.memory, t.rows = memory, all[:len(t.rows)]
	}
	t.rows = append(t.rows, row[Value]{value, key})
	return nil
}

// free releases the table's memory, and leaves it empty.
func (t *table[Value]) free() {
	if t.memory != nil {
		_ = unix.Munmap(t.memory) // it fails only for memory that is not mapped
	}
	*t = table[Value]{}
}

func (t *table[Value]) sort() {
	slices.SortFunc(t.rows, func(a, b row[Value]) int { return cmp.Compare(a.key, b.key) })
	clear(t.starts[:])
	for _, r := range t.rows {
		t.starts[r.key>>(64-indexBits)+1]++
	}
	for i := range 1 << indexBits {
		t.starts[i+1] += t.starts[i]
	}
}

func (t *table[Value]) get(key uint64) (value Value, ok bool) {
	index := key >> (64 - indexBits)
	rows := t.rows[t.starts[index]:t.starts[index+1]]
	i, ok := slices.BinarySearchFunc(rows, key, func(r row[Value], key uint64) int { return cmp.Compare(r.key, key) })
	if ok {
		value = rows[i].value
	}
	return value, ok
}

// sumSet is a list of checksums received from the other side. The list's last number is not a member, but a summary:
// the tree's checksum, or the number of renames.
type sumSet struct {
	table[struct{}]
	last uint64
}

func (s *sumSet) has(sum uint64) bool {
	_, ok := s.get(sum)
	return ok
}

// read replaces the set with the list in r.
func (s *sumSet) read(r io.Reader) error {
	s.free()
	buffered := bufio.NewReaderSize(r, bufferSize)
	var number [8]byte
	for count := 0; ; count++ {
		if _, err := io.ReadFull(buffered, number[:]); errors.Is(err, io.EOF) && count > 0 {
			s.sort()
			return nil
		} else if err != nil {
			return err
		}
		if count > 0 {
			if err := s.add(s.last, struct{}{}); err != nil {
				return err
			}
		}
		s.last = binary.LittleEndian.Uint64(number[:])
	}
}

// sumWriter writes what a sumSet reads.
type sumWriter struct{ buffer *bufio.Writer }

func newSumWriter(w io.Writer) sumWriter { return sumWriter{bufio.NewWriterSize(w, bufferSize)} }

func (w sumWriter) add(sum uint64) error {
	_, err := w.buffer.Write(binary.LittleEndian.AppendUint64(w.buffer.AvailableBuffer(), sum))
	return err
}

func (w sumWriter) finish(last uint64) error {
	if err := w.add(last); err != nil {
		return err
	}
	return w.buffer.Flush()
}
