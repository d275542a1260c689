package image

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"stowage/backends"
)

// extentsOf returns the runs of set bits.
func extentsOf(bits []bool) (extents []backends.Extent) {
	for i, set := range bits {
		switch last := len(extents) - 1; {
		case set && last >= 0 && extents[last].End == int64(i):
			extents[last].End++
		case set:
			extents = append(extents, backends.Extent{Start: int64(i), End: int64(i + 1)})
		}
	}
	return extents
}

func TestExtentsBehaveAsSets(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		bits := rapid.SliceOfN(rapid.Bool(), 24, 24)
		a, b := bits.Draw(t, "a"), bits.Draw(t, "b")
		onlyA, either := slices.Clone(a), slices.Clone(a)
		for i := range a {
			onlyA[i], either[i] = a[i] && !b[i], a[i] || b[i]
		}
		require.Equal(t, extentsOf(onlyA), without(extentsOf(a), extentsOf(b)))
		require.Equal(t, extentsOf(either), union(append(extentsOf(a), extentsOf(b)...)))
	})
}
