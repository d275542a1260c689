package blockfs

import (
	"fmt"
	"io"
	"slices"

	"stowage/backends"
)

// EndsAreNoise reports whether a device's first and last MiB look random, as they do on an encrypted device that has
// never been written to. A filesystem, a partition table or text does not look random.
func EndsAreNoise(device io.ReaderAt, size int64) (bool, error) {
	end := make([]byte, backends.MiB)
	for _, offset := range []int64{0, size - backends.MiB} {
		if _, err := device.ReadAt(end, offset); err != nil {
			return false, fmt.Errorf("looking for data: %w", err)
		}
		for sector := range slices.Chunk(end, sectorSize) {
			if !isNoise(sector) {
				return false, nil
			}
		}
	}
	return true, nil
}

func isNoise(sector []byte) bool {
	// A random sector contains about 221 of the 256 byte values, with a standard deviation of about 5.
	const fewest = 160
	var has [256]bool
	values := 0
	for _, b := range sector {
		if !has[b] {
			has[b] = true
			values++
		}
	}
	return values >= fewest
}
