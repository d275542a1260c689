package blockfs

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"

	"stowage/backends"
)

const (
	sectorSize = 512

	// These start the blocks of an ext4 journal, and the records of an xfs log.
	journalMagic, logMagic = 0xc03b3998, 0xfeedbabe
)

// HasUsedJournal reports whether a device holds the journal of an ext4, or the log
// of an xfs, that has been written to since mkfs. So it recognises a filesystem
// that has been used, even if its superblock is gone. mkfs writes one header, and the first mount more.
func HasUsedJournal(ctx context.Context, device io.ReaderAt, size int64) (bool, error) {
	headers := map[int64]bool{}
	buffer := make([]byte, backends.MiB)
	for _, place := range journalPlaces(size) {
		for at := max(place.Start, 0); at+backends.MiB <= min(place.End, size) && len(headers) < 2; at += backends.MiB {
			if _, err := device.ReadAt(buffer, at); err != nil {
				return false, fmt.Errorf("looking for an earlier filesystem: %w", err)
			}
			if err := ctx.Err(); err != nil {
				return false, err
			}
			for sector := 0; sector < len(buffer); sector += sectorSize {
				if isHeader(buffer[sector:]) {
					headers[at+int64(sector)] = true
				}
			}
		}
	}
	return len(headers) > 1, nil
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
