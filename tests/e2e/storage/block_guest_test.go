//go:build e2e && soak

package storage

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

func TestARawBlockVolumeOnTheKernelsClientAndNBDInAGuest(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	host := harness.NewNamedDriver(t, "rawguest", cephPool(t))
	host.WriteDevice(host.Mount("dev", named("data", "volumeMode", "Block", "size", "16Mi")), "fuse")
	host.Unmount(host.Path("dev"))
	pool := func(mapper string) string {
		return host.WriteFile(mapper+".yaml", "name: rawguest\ntimeout: 10m\n"+ceph.Pool("mapper: "+mapper+", keyFile: "+ceph.KeyFile))
	}
	guest.Run(t, `data='{"name": "data", "volumeMode": "Block"}'
		# It takes what the device should hold, what to write, and the size to grow to in MiB.
		use() {
			stowage-lite mount reader '{"name": "data", "volumeMode": "Block", "readOnly": true}'
			[ "$(head -c 4 reader)" = "$1" ]
			if printf oops >reader; then exit 1; fi
			stowage-lite mount dev "$data"; printf "$2" >dev
			stowage-lite expandfs "$data" '' dev "$3Mi" 0
			[ $(blockdev --getsize64 dev) = $(($3 << 20)) ]; [ $(blockdev --getsize64 reader) = $(($3 << 20)) ]
			stowage-lite unmount reader; stowage-lite unmount dev; [ -z "$(losetup --all)" ]
		}
		export STOWAGE_POOL=`+pool("kernel")+`
		use fuse krbd 32; [ -z "$(ls /sys/bus/rbd/devices)" ]
		export STOWAGE_POOL=`+pool("nbd")+`
		use krbd .nbd 48; [ -z "$(pgrep rbd-nbd)" ]`, []string{"rbd", "nbd", "cbc", "aes_generic"})
	require.Equal(t, ".nbd", host.ReadDevice(host.Mount("dev", named("data", "volumeMode", "Block"))))
	host.Unmount(host.Path("dev"))
}
