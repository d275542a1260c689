package image

import (
	"cmp"
	"slices"

	"stowage/backends"
)

func bytesIn(extents []backends.Extent) (total int64) {
	for _, e := range extents {
		total += e.End - e.Start
	}
	return total
}

// union puts extents in order, and joins those that touch.
func union(extents []backends.Extent) (joined []backends.Extent) {
	slices.SortFunc(extents, func(a, b backends.Extent) int { return cmp.Compare(a.Start, b.Start) })
	for _, e := range extents {
		if last := len(joined) - 1; last >= 0 && e.Start <= joined[last].End {
			joined[last].End = max(joined[last].End, e.End)
		} else {
			joined = append(joined, e)
		}
	}
	return joined
}

// without returns the parts of extents that are not in gaps. Both must be sorted, and so is the result.
func without(extents, gaps []backends.Extent) (rest []backends.Extent) {
	for _, e := range extents {
		for ; len(gaps) > 0 && gaps[0].Start < e.End; gaps = gaps[1:] {
			if gaps[0].Start > e.Start {
				rest = append(rest, backends.Extent{Start: e.Start, End: gaps[0].Start})
			}
			if e.Start = max(e.Start, gaps[0].End); gaps[0].End > e.End {
				break // it reaches into the next extent
			}
		}
		if e.Start < e.End {
			rest = append(rest, e)
		}
	}
	return rest
}
