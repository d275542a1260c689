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

// A file with holes is stored in GNU's sparse format 1.0, which bsdtar also reads and writes. Its entry starts with a
// map in decimal lines: the number of extents, and then the offset and length of each. The extents' data follows.

const (
	// maxExtents keeps a sparse map within maxHeader, however large its numbers are.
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

// dataExtents returns the parts of a file that are not holes. If there are more than maxExtents, it treats the smallest
// holes as data, and isExact is false.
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
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP): // the filesystem cannot report holes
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

// join appends an extent, or merges it into the last one if the gap between them is at most hole bytes.
func join(extents []extent, e extent, hole int64) []extent {
	if last := len(extents) - 1; last >= 0 && e.offset-extents[last].end() <= hole {
		extents[last].length = e.end() - extents[last].offset
		return extents
	}
	return append(extents, e)
}

// markSparse turns the header into that of a sparse file, and returns the map that must follow it.
func (h *header) markSparse(extents []extent) []byte {
	h.record("GNU.sparse.major", "1")
	h.record("GNU.sparse.minor", "0")
	h.recordName("GNU.sparse.name", h.path)
	h.record("GNU.sparse.realsize", strconv.FormatInt(h.stat.Size, 10))
	// A tar without sparse support extracts the map and the data under this name, so they cannot be mistaken for the
	// file.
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

// nameOf returns an entry's path. For a sparse file it prefers the record "path", unless that is the placeholder name.
// bsdtar 3.6 truncates GNU.sparse.name if it is long and not UTF-8.
func nameOf(h *tar.Header) string {
	if path := h.PAXRecords["path"]; path != "" && isSparse(h) && !strings.Contains(path, "GNUSparseFile.") {
		return path
	}
	return h.Name
}

// storedExtents parses the map of an entry in sparse format 1.0, from the raw bytes that were read for its header.
// archive/tar has validated the map but does not expose it, and would take minutes to expand a terabyte of holes into
// zeroes.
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

// writeWithHoles writes data at offset, and skips the pages that are all zeroes.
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
		n, err := retryEINTR(func() (int, error) { return unix.Pwrite(fd, data, offset) })
		if err != nil {
			return os.NewSyscallError("write", err)
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

// startWriteback starts writing each 8 MiB chunk of a file to disk as soon as a write completes it, so that little is
// left for the final sync.
func startWriteback(fd int, written extent) {
	const chunk = 8 << 20
	if first := written.offset / chunk; written.end()/chunk > first {
		_ = unix.SyncFileRange(fd, first*chunk, chunk, unix.SYNC_FILE_RANGE_WRITE) // the final sync reports any failure
	}
}
