//go:build guest

package finder_test

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/internal/finder"
)

// TestRealDisks runs in a qemu guest that the tests of the clouds boot, with two disks of one size.
func TestRealDisks(t *testing.T) {
	const size = 4 * backends.MiB
	lun := func(n int) *finder.LUN {
		return &finder.LUN{Number: n, SCSIControllers: []string{"/virtio"}, NVMeModel: "none"}
	}
	for want, addresses := range map[string][]finder.Address{
		"disk0": {{Serial: "first"}, {WWN: "6000C29000000001"}, {LUN: lun(0)}},
		"disk1": {{Serial: "second"}, {WWN: "6000c29000000002"}, {LUN: lun(1)}},
	} {
		for _, address := range addresses {
			device, err := finder.Await(t.Context(), address, size)
			require.NoError(t, err)
			content, err := os.ReadFile(device)
			require.NoError(t, err)
			require.Equal(t, want, string(content[:len(want)]), address)
		}
	}
	for serial, wrongSize := range map[string]int64{"firs": size, "first": 2 * size} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		_, err := finder.Await(ctx, finder.Address{Serial: serial}, wrongSize)
		cancel()
		require.ErrorIs(t, err, backends.ErrUnavailable)
	}
}
