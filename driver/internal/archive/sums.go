package archive

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/binary"
	"os"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"
)

// sumOf returns the checksum of a string. All checksums are XXH64. The checksum of a whole is the arithmetic sum of its
// parts' checksums, so the parts may come in any order, and one can be replaced without reading the others.

func sumOf(text string) uint64 { return xxhash.Sum64String(text) }

func combine(numbers ...uint64) uint64 {
	var space [80]byte
	text := space[:0]
	for _, n := range numbers {
		text = binary.LittleEndian.AppendUint64(text, n)
	}
	return xxhash.Sum64(text)
}

// inodeSum returns the checksum of everything that a copy preserves of a file, except its names.
func (h *header) inodeSum(content uint64) uint64 {
	var sizeOrDevice uint64
	switch h.flag {
	case tar.TypeReg:
		sizeOrDevice = uint64(h.stat.Size)
	case tar.TypeChar, tar.TypeBlock:
		sizeOrDevice = h.stat.Rdev
	}
	return combine(uint64(h.stat.Mode), uint64(h.stat.Uid), uint64(h.stat.Gid), uint64(h.stat.Mtim.Sec), uint64(h.stat.Mtim.Nsec),
		sizeOrDevice, sumOf(h.link), h.attributeSum, content)
}

// contentSum adds up the checksums of a file's pages, each hashed with its offset. A page of zeroes adds nothing, so
// the sum does not depend on which of them a filesystem stores as holes.
type contentSum struct {
	total uint64

	// filled counts the pages that are not all zeroes, in all files so far.
	filled int64

	// partial buffers the page at offset, if only a part of it has been added so far.
	partial    [pageSize]byte
	offset     int64
	hasPartial bool
}

// add adds data, which must come in file order. It returns a checksum of just this data, zeroes included.
func (s *contentSum) add(offset int64, data []byte) (sum uint64) {
	for len(data) > 0 {
		within := offset % pageSize
		part := data[:min(len(data), int(pageSize-within))]
		if offset-within != s.offset {
			s.flush()
		}
		partSum := combine(uint64(offset), xxhash.Sum64(part))
		if len(part) < pageSize {
			copy(s.partial[within:], part)
			s.offset, s.hasPartial = offset-within, true
		} else if !bytes.Equal(part, zeroPage[:]) {
			s.total += partSum
			s.filled++
		}
		sum, offset, data = sum+partSum, offset+int64(len(part)), data[len(part):]
	}
	return sum
}

func (s *contentSum) flush() {
	if s.hasPartial && s.partial != zeroPage {
		s.total += combine(uint64(s.offset), xxhash.Sum64(s.partial[:]))
		s.partial = zeroPage
		s.filled++
	}
	s.hasPartial = false
}

// finish returns the sum, and resets it for the next file.
func (s *contentSum) finish() (total uint64) {
	s.flush()
	total, s.total = s.total, 0
	return total
}

// scanner reads files to compute their checksums.
type scanner struct {
	content contentSum
	buffer  [bufferSize]byte
}

// blockVisitor is called for each part of an extent that lies within one block, with that part's checksum.
type blockVisitor func(part extent, sum uint64) error

func ignoreBlocks(extent, uint64) error { return nil }

// scan returns the content sum of the extents, and calls visit for each block. Anything past the file's end counts as
// zeroes.
func (s *scanner) scan(ctx context.Context, fd int, extents []extent, blockLength int64, visit blockVisitor) (uint64, error) {
	s.content.finish()
	for _, e := range extents {
		part, sum := extent{e.offset, 0}, uint64(0)
		for part.end() < e.end() {
			data := s.buffer[:min(e.end()-part.end(), bufferSize-part.end()%bufferSize)]
			if err := readAt(ctx, fd, data, part.end()); err != nil {
				return 0, err
			}
			for len(data) > 0 {
				n := min(int64(len(data)), blockLength-part.end()%blockLength)
				sum += s.content.add(part.end(), data[:n])
				if data, part.length = data[n:], part.length+n; part.end()%blockLength != 0 && part.end() < e.end() {
					continue
				}
				if err := visit(part, sum); err != nil {
					return 0, err
				}
				part, sum = extent{part.end(), 0}, 0
			}
		}
	}
	return s.content.finish(), nil
}

// sum is scan without a visitor.
func (s *scanner) sum(ctx context.Context, fd int, extents ...extent) (uint64, error) {
	return s.scan(ctx, fd, extents, bufferSize, ignoreBlocks)
}

// sumFile returns the content sum of a regular file, which must be open, and zero for any other kind.
func (s *scanner) sumFile(ctx context.Context, f *walkEntry) (uint64, error) {
	if f.kind() != unix.S_IFREG {
		return 0, nil
	}
	if f.stat.Size <= bufferSize { // reading its holes costs less than looking for them
		return s.sum(ctx, f.fd, extent{0, f.stat.Size})
	}
	extents, _, err := dataExtents(f.fd, f.stat.Size)
	if err != nil {
		return 0, err
	}
	return s.sum(ctx, f.fd, extents...)
}

func readAt(ctx context.Context, fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := retryEINTR(func() (int, error) { return unix.Pread(fd, data, offset) })
		if err != nil {
			return os.NewSyscallError("read", err)
		}
		if n == 0 {
			clear(data)
			break
		}
		data, offset = data[n:], offset+int64(n)
	}
	return ctx.Err()
}

// treeSum is the checksum of a whole tree: its entries, and which of them are hard links to each other.
type treeSum struct {
	entries uint64
	shared  map[fileID]sharedFile
}

type sharedFile struct {
	inodeSum, pathSums uint64
	hasMore            bool
}

// earlier returns the inode sum of a file that has already been added under another name.
func (t *treeSum) earlier(f *walkEntry) (inodeSum uint64, ok bool) {
	file, ok := t.shared[f.id()]
	return file.inodeSum, ok && f.isHardLinked()
}

func (t *treeSum) add(f *walkEntry, inodeSum uint64) {
	t.entries += entrySum(sumOf(f.path), inodeSum)
	if !f.isHardLinked() {
		return
	}
	if t.shared == nil {
		t.shared = map[fileID]sharedFile{}
	}
	file, hasMore := t.shared[f.id()]
	t.shared[f.id()] = sharedFile{inodeSum, file.pathSums + sumOf(f.path), hasMore}
}

func (t *treeSum) total() uint64 {
	total := t.entries
	for _, file := range t.shared {
		if file.hasMore { // otherwise its other links are outside the tree
			total += combine(file.pathSums)
		}
	}
	return total
}

// The functions below encode what the two sides tell each other about a path. Each takes the path's checksum.

// entrySum says that the replica has a file with this inode sum at the path.
func entrySum(path, inodeSum uint64) uint64 { return combine(path, inodeSum) }

// blockSum says that the replica's file at the path has a block with this checksum.
func blockSum(path, sum uint64) uint64 { return combine(path, sum, 0) }

// patchableSum says that the replica has sent the block checksums of the file at the path.
func patchableSum(path uint64) uint64 { return combine(path, 0, 0, 0) }

// renamedSum says that the source has renamed the file that was at the path.
func renamedSum(path uint64) uint64 { return combine(path, 0, 0, 1) }
