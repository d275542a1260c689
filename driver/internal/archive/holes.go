package archive

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A file with holes is stored in GNU's sparse format 1.0, which bsdtar also reads
// and writes. Its entry starts with a map in decimal lines: the number of
// extents, and then the offset and length of each. Their data follows.

const (
	// maxExtents keeps a map within maxHeader, whatever its numbers.
	maxExtents = 25_000

	pageSize = 4096
)

// extent is a part of a file that is not a hole.
type extent struct{ offset, length int64 }

func (e extent) end() int64 { return e.offset + e.length }

func lengthOf(extents []extent) (total int64) {
	for _, e := range extents {
		total += e.length
	}
	return total
}

// dataExtents is not exact for a file with more than maxExtents, whose smallest holes it takes for data.
func dataExtents(fd int, size int64) (extents []extent, isExact bool, err error) {
	var smallestHole int64
	for offset := int64(0); offset < size; {
		end, err := unix.Seek(fd, offset, unix.SEEK_HOLE)
		if err == nil && end > offset {
			extents = join(extents, extent{offset, min(end, size) - offset}, smallestHole)
		}
		if offset = size; err == nil && end < size {
			offset, err = unix.Seek(fd, end, unix.SEEK_DATA)
		}
		switch {
		case errors.Is(err, unix.ENXIO): // there is no more data
			offset = size
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP): // the filesystem does not tell
			return []extent{{0, size}}, true, nil
		case err != nil:
			return nil, false, os.NewSyscallError("lseek", err)
		}
		for len(extents) > maxExtents {
			smallestHole = max(2*smallestHole, pageSize)
			all := extents
			extents = extents[:0]
			for _, e := range all {
				extents = join(extents, e, smallestHole)
			}
		}
	}
	return extents, smallestHole == 0, nil
}

// join adds an extent, as part of the last if the hole between them is no larger than hole.
func join(extents []extent, e extent, hole int64) []extent {
	if last := len(extents) - 1; last >= 0 && e.offset-extents[last].end() <= hole {
		extents[last].length = e.end() - extents[last].offset
		return extents
	}
	return append(extents, e)
}

// markSparse makes the header that of a file with holes, and returns the map that is to follow it.
func (h *header) markSparse(extents []extent) []byte {
	h.record("GNU.sparse.major", "1")
	h.record("GNU.sparse.minor", "0")
	h.recordName("GNU.sparse.name", h.path)
	h.record("GNU.sparse.realsize", strconv.FormatInt(h.stat.Size, 10))
	// A tar that knows no holes unpacks the map and the data under this name, and so not as the file.
	h.path = "./GNUSparseFile.0/" + strconv.FormatUint(h.stat.Ino, 10)

	// GNU tar takes the file's size from the last extent.
	holeMap := fmt.Appendf(nil, "%d\n", len(extents)+1)
	for _, e := range append(extents, extent{h.stat.Size, 0}) {
		holeMap = fmt.Appendf(holeMap, "%d\n%d\n", e.offset, e.length)
	}
	holeMap = append(holeMap, make([]byte, padding(int64(len(holeMap))))...)
	h.size += int64(len(holeMap))
	return holeMap
}

func isSparse(h *tar.Header) bool {
	return h.Typeflag == tar.TypeGNUSparse || h.PAXRecords["GNU.sparse.major"] != "" || h.PAXRecords["GNU.sparse.map"] != ""
}

// nameOf prefers the record "path" where that is no stand-in. bsdtar 3.6 cuts short
// the other name of a file with holes, if it is long and is not UTF-8.
func nameOf(h *tar.Header) string {
	if path := h.PAXRecords["path"]; path != "" && isSparse(h) && !strings.Contains(path, "GNUSparseFile.") {
		return path
	}
	return h.Name
}

// storedExtents returns those of an entry in format 1.0, given all that was read
// for its header. archive/tar has checked the map, but does not give it out, and
// would take minutes to spell out a terabyte of holes.
func storedExtents(h *tar.Header, read []byte) (extents []extent, ok bool) {
	if h.PAXRecords["GNU.sparse.major"] != "1" || h.PAXRecords["GNU.sparse.minor"] != "0" || h.Typeflag == tar.TypeGNUSparse {
		return nil, false
	}
	if len(read) < blockSize || read[flagField.start] != tar.TypeXHeader {
		return nil, false
	}
	records, err := strconv.ParseInt(strings.Trim(string((*block)(read).at(sizeField)), " \x00"), 8, 32)
	own := blockSize + records + padding(records)
	if err != nil || records < 0 || own+blockSize >= int64(len(read)) || read[own+int64(flagField.start)] != h.Typeflag {
		return nil, false
	}
	var numbers []int64
	for line := range bytes.Lines(read[own+blockSize:]) {
		n, err := strconv.ParseInt(strings.TrimSuffix(string(line), "\n"), 10, 64)
		if err != nil {
			return nil, false
		}
		if numbers = append(numbers, n); int64(len(numbers)) > 2*numbers[0] {
			break
		}
	}
	for i := 1; i+1 < len(numbers); i += 2 {
		extents = append(extents, extent{numbers[i], numbers[i+1]})
	}
	return extents, true
}

var zeroPage [pageSize]byte

// writeWithHoles leaves out the pages that are all zeroes.
func writeWithHoles(fd int, data []byte, offset int64) error {
	start := 0
	for page := 0; page < len(data); page += pageSize {
		end := min(page+pageSize, len(data))
		if !bytes.Equal(data[page:end], zeroPage[:end-page]) {
			continue
		}
		if err := writeAt(fd, data[start:page], offset+int64(start)); err != nil {
			return err
		}
		start = end
	}
	return writeAt(fd, data[start:], offset+int64(start))
}

func writeAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := again(func() (int, error) { return unix.Pwrite(fd, data, offset) })
		if err != nil {
			return os.NewSyscallError("write", err)
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

// startWriteback sets the disk to work on each stretch of a file that a write completes, so that little is left for the last sync.
func startWriteback(fd int, written extent) {
	const stretch = 8 << 20
	if first := written.offset / stretch; written.end()/stretch > first {
		_ = unix.SyncFileRange(fd, first*stretch, stretch, unix.SYNC_FILE_RANGE_WRITE) // that sync reports a failure
	}
}
