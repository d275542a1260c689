package archive

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"slices"
)

// table is a map from checksums that takes little more memory than its rows, where
// Go's own takes up to twice that. It is filled, then sorted, and only then read.
// Being in parts, it never has to be copied whole in order to grow.
type table[Value any] [1024][]row[Value]

type row[Value any] struct {
	value Value
	key   uint64
}

func (t *table[Value]) add(key uint64, value Value) {
	part := &t[key%uint64(len(t))]
	if len(*part) == cap(*part) {
		*part = append(make([]row[Value], 0, len(*part)+len(*part)/8+8), *part...)
	}
	*part = append(*part, row[Value]{value, key})
}

func (t *table[Value]) sort() {
	for _, part := range t {
		slices.SortFunc(part, func(a, b row[Value]) int { return a.compare(b.key) })
	}
}

func (r row[Value]) compare(key uint64) int {
	switch {
	case r.key < key:
		return -1
	case r.key > key:
		return 1
	}
	return 0
}

func (t *table[Value]) get(key uint64) (value Value, ok bool) {
	part := t[key%uint64(len(t))]
	i, ok := slices.BinarySearchFunc(part, key, row[Value].compare)
	if ok {
		value = part[i].value
	}
	return value, ok
}

// sumSet is a list of checksums that has come from the other side. The last of the list says something of the whole.
type sumSet struct {
	table[struct{}]
	last uint64
}

func (s *sumSet) has(sum uint64) bool {
	_, ok := s.get(sum)
	return ok
}

// read replaces the set.
func (s *sumSet) read(r io.Reader) error {
	for i := range s.table {
		s.table[i] = s.table[i][:0]
	}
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
			s.add(s.last, struct{}{})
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
