package lvm

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestALoopDeviceOnADeviceIsKnownFromAnyContainer(t *testing.T) {
	devices, err := os.ReadDir("/sys/class/block")
	require.NoError(t, err)
	require.NotEmpty(t, devices)
	for file, want := range map[string]bool{
		"/dev/dm-3":                        true,
		"/host/dev/" + devices[0].Name():   true,
		"/host/dev/mapper/vg-stowage.data": true,
		"/var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices/pv/dev/uid": true,
		"/dev/shm/disk.img":  false,
		"/home/dev/disk.img": false,
		"":                   false,
	} {
		require.Equal(t, want, namesDevice(file), file)
	}
}
