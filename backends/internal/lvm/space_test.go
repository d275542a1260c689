package lvm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
)

// The tests in the guest fill a real pool's data space. Its metadata would take them too long.
func TestAThinPoolClosesBeforeEitherAreaIsFull(t *testing.T) {
	for pool, want := range map[thinPool]error{
		{data: 0.89, metadata: 0.79}:     nil,
		{data: 0.9}:                      backends.ErrNoSpace,
		{metadata: 0.8}:                  backends.ErrNoSpace,
		{data: 1, health: "out_of_data"}: backends.ErrNoSpace,
		{health: "metadata_read_only"}:   backends.ErrUnavailable,
		{health: "failed"}:               backends.ErrUnavailable,
	} {
		require.ErrorIs(t, pool.checkOpen(), want, "%+v", pool)
	}
}
