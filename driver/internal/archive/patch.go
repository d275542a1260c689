package archive

import (
	"cmp"
	"context"
	"encoding/binary"
	"strconv"
	"sync"
)

// A patch is an entry that only a Replica takes. It has the header of an empty file, with
// patchRecord. Two lists of extents follow, each ending with an empty one: all
// those of the file that are not holes, and those that have changed, each with its data.

const (
	// patchRecord has the file's size.
	patchRecord = "STOWAGE.patch"

	// renamedRecord has the sum of the file's earlier path, by which Prune has set it aside.
	renamedRecord = "STOWAGE.renamed"
)

// startPatch writes all but the second list.
func (c changes) startPatch(f *found, base uint64) ([]extent, error) {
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

// sendRename is sendPatch for a file that is known not to have changed.
func (c changes) sendRename(f *found, base uint64) error {
	if _, err := c.startPatch(f, base); err != nil {
		return err
	}
	return c.endPatch()
}

// sendPatch reads several stretches of the file at once, since that is most of the time that a workload is stopped.
func (c changes) sendPatch(ctx context.Context, f *found, base uint64) (inodeSum uint64, err error) {
	extents, err := c.startPatch(f, base)
	if err != nil {
		return 0, err
	}
	var content uint64
	for len(extents) > 0 {
		var comparing sync.WaitGroup
		for i := range c.comparers {
			var stretch []extent
			stretch, extents = cutStretch(extents, max(16<<20, c.blockLength))
			comparing.Go(func() { c.comparers[i].compare(ctx, c.Original, f.fd, base, stretch) })
		}
		comparing.Wait()
		for i := range c.comparers {
			content += c.comparers[i].content
			if err := cmp.Or(c.comparers[i].err, c.sendExtents(f.fd, c.comparers[i].changed)); err != nil {
				return 0, err
			}
		}
	}
	c.packer.content.finish() // it has had only the changes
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

// cutStretch splits extents at the first multiple of length after their start.
func cutStretch(extents []extent, length int64) (stretch, rest []extent) {
	for len(extents) > 0 && (stretch == nil || extents[0].offset/length == stretch[0].offset/length) {
		e := &extents[0]
		part := extent{e.offset, min(e.length, length-e.offset%length)}
		stretch, *e = append(stretch, part), extent{part.end(), e.length - part.length}
		if e.length == 0 {
			extents = extents[1:]
		}
	}
	return stretch, extents
}

// comparer finds the parts of a stretch that the replica lacks.
type comparer struct {
	scanner scanner
	changed []extent
	content uint64
	err     error
}

func (c *comparer) compare(ctx context.Context, o *Original, fd int, base uint64, stretch []extent) {
	c.changed = c.changed[:0]
	c.content, c.err = c.scanner.scan(ctx, fd, stretch, o.blockLength, func(part extent, sum uint64) error {
		if !o.held.has(blockSum(base, sum)) {
			c.changed = join(c.changed, part, 0)
		}
		return nil
	})
}
