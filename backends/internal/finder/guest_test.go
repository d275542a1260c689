//go:build guest

package finder

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/backends"
)

// TestRealDisks runs in a qemu guest that the tests of the clouds boot, with two SCSI and two NVMe disks of one size.
func TestRealDisks(t *testing.T) {
	const size = 4 * backends.MiB
	scsi := func(n int) *LUN {
		return &LUN{Number: n, SCSIControllers: []string{"absent", "/virtio"}, NVMeModel: "none"}
	}
	nvme := func(n int) *LUN { return &LUN{Number: n, NVMeModel: "QEMU NVMe Ctrl", NVMeOffset: 2} }
	await := func(want string, a Address, size int64) string {
		device, err := Await(t.Context(), a, size)
		require.NoError(t, err)
		content, err := os.ReadFile(device)
		require.NoError(t, err)
		require.Equal(t, want, string(content[:len(want)]), a)
		return device
	}
	for want, addresses := range map[string][]Address{
		"disk0": {{Serial: "first"}, {WWN: "6000C29000000001"}, {LUN: scsi(0)}, {Serial: "first", WWN: "00"}},
		"disk1": {{Serial: "second"}, {WWN: "6000c29000000002"}, {LUN: scsi(1)}, {Serial: "absent", WWN: "6000c29000000002"}},
		"disk2": {{LUN: nvme(0)}},
		"disk3": {{LUN: nvme(1)}},
	} {
		for _, address := range addresses {
			await(want, address, size)
		}
	}
	await("disk0", Address{Serial: "first", Header: backends.MiB}, size+backends.MiB)
	for address, wrongSize := range map[Address]int64{{Serial: "firs"}: size, {Serial: "first"}: 2 * size, {Serial: "first", Header: backends.MiB}: 2 * size} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second/2)
		_, err := Await(ctx, address, wrongSize)
		cancel()
		require.ErrorIs(t, err, backends.ErrUnavailable)
	}

	// qemu has nothing where Google has a name, so the EUI-64 shows that the right namespace has answered.
	const endOfEUI64 = 127
	page, err := queryNamespace(entryOf(await("disk3", Address{LUN: nvme(1)}, size)))
	require.NoError(t, err)
	require.EqualValues(t, 3, page[endOfEUI64])

	device := await("disk1", Address{LUN: scsi(1)}, size)
	generation := Generation(device)
	Forget(device)
	require.Empty(t, Generation(device))
	require.NotContains(t, []string{"", generation}, Generation(await("disk1", Address{LUN: scsi(1)}, size)), "it is found again, as a new device")
}
