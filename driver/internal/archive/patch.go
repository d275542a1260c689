package archive

import (
	"cmp"
	"context"
	"encoding/binary"
	"strconv"
	"sync"
)

// A patch is a tar entry that only a Replica understands. It has the header of an empty file, with patchRecord. Two
// lists of extents follow, each ending with an empty extent. The first has all of the file's data extents. The second
// has the extents that have changed, each followed by its data.

const (
	// patchRecord holds the file's size.
	patchRecord = "STOWAGE.patch"

	// renamedRecord holds the sum of the file's earlier path, which is the name under which Prune has set it aside.
	renamedRecord = "STOWAGE.renamed"
)

// startPatch writes a patch's header and its first list, and returns the file's data extents.
func (c changes) startPatch(f *walkEntry, base uint64) ([]extent, error) {
	h := &c.packer.header
	extents, _, err := dataExtents(f.fd, f.stat.Size)
	if err = cmp.Or(err, h.describe(f)); err != nil {
		return nil, err
	}
	h.record(patchRecord, strconv.FormatInt(f.stat.Size, 10))
	if base != sumOf(f.path) {
		h.record(renamedRecord, asideName(base))
	}
	if err := h.write(c.packer.out); err != nil {
		return nil, err
	}
	for _, e := range extents {
		if err := c.writeExtent(e); err != nil {
			return nil, err
		}
	}
	c.packer.totals.Entries++
	return extents, c.writeExtent(extent{})
}

func (c changes) writeExtent(e extent) error {
	return c.packer.out.write(binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, uint64(e.offset)), uint64(e.length)))
}

func (c changes) endPatch() error {
	out := c.packer.out
	if err := c.writeExtent(extent{}); err != nil {
		return err
	}
	return out.zeroes(padding(int64(len(out.buffer))))
}

// sendRename sends a patch with no data, for a file that has only been renamed.
func (c changes) sendRename(f *walkEntry, base uint64) error {
	if _, err := c.startPatch(f, base); err != nil {
		return err
	}
	return c.endPatch()
}

// sendPatch sends the blocks of a file that the replica lacks. It compares several chunks in parallel, since that
// reading is most of the time for which a workload is stopped.
func (c changes) sendPatch(ctx context.Context, f *walkEntry, base uint64) (inodeSum uint64, err error) {
	extents, err := c.startPatch(f, base)
	if err != nil {
		return 0, err
	}
	var content uint64
	for len(extents) > 0 {
		var comparing sync.WaitGroup
		for i := range c.comparers {
			var chunk []extent
			chunk, extents = cutChunk(extents, max(16<<20, c.blockLength))
			comparing.Go(func() { c.comparers[i].compare(ctx, c.Source, f.fd, base, chunk) })
		}
		comparing.Wait()
		for i := range c.comparers {
			content += c.comparers[i].content
			if err := cmp.Or(c.comparers[i].err, c.sendExtents(f.fd, c.comparers[i].changed)); err != nil {
				return 0, err
			}
		}
	}
	c.packer.content.finish() // discard the packer's sum, which covers only the changes
	return c.packer.header.inodeSum(content), c.endPatch()
}

func (c changes) sendExtents(fd int, extents []extent) error {
	for _, e := range extents {
		c.packer.totals.Bytes += e.length
		if err := c.writeExtent(e); err != nil {
			return err
		}
		if err := c.packer.addData(fd, e); err != nil {
			return err
		}
	}
	return nil
}

// cutChunk splits extents at the first multiple of length after their start.
func cutChunk(extents []extent, length int64) (chunk, rest []extent) {
	for len(extents) > 0 && (chunk == nil || extents[0].offset/length == chunk[0].offset/length) {
		e := &extents[0]
		part := extent{e.offset, min(e.length, length-e.offset%length)}
		chunk, *e = append(chunk, part), extent{part.end(), e.length - part.length}
		if e.length == 0 {
			extents = extents[1:]
		}
	}
	return chunk, extents
}

// comparer finds the parts of one chunk that the replica lacks.
type comparer struct {
	scanner scanner
	changed []extent
	content uint64
	err     error
}

func (c *comparer) compare(ctx context.Context, o *Source, fd int, base uint64, chunk []extent) {
	c.changed = c.changed[:0]
	c.content, c.err = c.scanner.scan(ctx, fd, chunk, o.blockLength, func(part extent, sum uint64) error {
		if !o.replicaSums.has(blockSum(base, sum)) {
			c.changed = join(c.changed, part, 0)
		}
		return nil
	})
}
