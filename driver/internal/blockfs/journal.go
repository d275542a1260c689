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

	// These start the blocks of an ext4 journal, and the records of an xfs log.
	journalMagic, logMagic = 0xc03b3998, 0xfeedbabe
)

// Traces is what a device shows of an earlier filesystem, even one whose superblock is gone.
type Traces struct {
	// HasUsedJournal is set for the journal of an ext4, or the log of an xfs, that has
	// been written to since mkfs. mkfs writes one header, and the first mount more.
	HasUsedJournal bool

	// Written is how many bytes are in sectors that are not zero, where a journal may be.
	Written int64
}

// FindTraces reads the places where a journal may be, which are at most 200 MiB.
func FindTraces(ctx context.Context, device io.ReaderAt, size int64) (Traces, error) {
	var traces Traces
	headers, seen, buffer := 0, map[int64]bool{}, make([]byte, backends.MiB)
	for _, place := range journalPlaces(size) {
		for at := max(place.Start, 0); at+backends.MiB <= min(place.End, size); at += backends.MiB {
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

// journalPlaces are where mkfs starts a journal: near the start of a small
// device, in the middle, or else at the start of an ext4 block group up to one
// flexible group before that.
func journalPlaces(size int64) []backends.Extent {
	const (
		group     = 128 * backends.MiB
		flexGroup = 16 * group
		near      = 16 * backends.MiB
		tables    = 6 * backends.MiB // the most that comes first in a group
	)
	middle := size / 2 / backends.MiB * backends.MiB
	places := []backends.Extent{{End: 2 * near}, {Start: middle - near, End: middle + near}}
	for at := max(middle-flexGroup, 0) / group * group; at <= middle+2*group; at += group {
		places = append(places, backends.Extent{Start: at, End: at + tables})
	}
	return places
}
