package blockfs

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"slices"

	"stowage/backends"
)

const (
	sectorSize = 512

	// The magic numbers that start the blocks of an ext4 journal, and the records of an xfs log.
	journalMagic, logMagic = 0xc03b3998, 0xfeedbabe
)

// Traces is the evidence on a device of an earlier filesystem, even one whose superblock is gone.
type Traces struct {
	// HasUsedJournal is set if an ext4 journal or an xfs log has been written to since mkfs. mkfs writes one header,
	// and the first mount writes more.
	HasUsedJournal bool

	// Written counts the bytes in non-zero sectors, within the regions where a journal may be.
	Written int64
}

// FindTraces reads the regions where a journal may be, which add up to at most 200 MiB.
func FindTraces(ctx context.Context, device io.ReaderAt, size int64) (Traces, error) {
	var traces Traces
	headers, seen, buffer := 0, map[int64]bool{}, make([]byte, backends.MiB)
	for _, region := range journalRegions(size) {
		for at := max(region.Start, 0); at+backends.MiB <= min(region.End, size); at += backends.MiB {
			if seen[at] {
				continue
			}
			seen[at] = true
			if _, err := device.ReadAt(buffer, at); cmp.Or(err, ctx.Err()) != nil {
				return traces, fmt.Errorf("looking for an earlier filesystem: %w", cmp.Or(err, ctx.Err()))
			}
			for sector := range slices.Chunk(buffer, sectorSize) {
				if isHeader(sector) {
					headers++
				}
				if bytes.Count(sector, []byte{0}) != sectorSize {
					traces.Written += sectorSize
				}
			}
		}
	}
	traces.HasUsedJournal = headers > 1
	return traces, nil
}

func isHeader(sector []byte) bool {
	magic, cycle := binary.BigEndian.Uint32(sector), binary.BigEndian.Uint32(sector[4:])
	return magic == journalMagic || magic == logMagic && cycle != 0
}

// journalRegions returns the regions where mkfs may start a journal: near the start of a small device, in the middle,
// and at the start of each ext4 block group up to one flexible group before the middle.
func journalRegions(size int64) []backends.Extent {
	const (
		group     = 128 * backends.MiB
		flexGroup = 16 * group
		near      = 16 * backends.MiB
		tables    = 6 * backends.MiB // the most metadata that precedes the journal in a group
	)
	middle := size / 2 / backends.MiB * backends.MiB
	regions := []backends.Extent{{End: 2 * near}, {Start: middle - near, End: middle + near}}
	for at := max(middle-flexGroup, 0) / group * group; at <= middle+2*group; at += group {
		regions = append(regions, backends.Extent{Start: at, End: at + tables})
	}
	return regions
}
