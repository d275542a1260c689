//go:build e2e && soak

package storage

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

func TestTheKernelsClientAtItsLimits(t *testing.T) {
	t.Parallel()
	ceph := servers.GetSecondCeph(t)
	host := harness.NewNamedDriver(t, "limits", ceph.Pool("mapper: fuse, keyFile: "+ceph.KeyFile))
	host.Seed()
	host.OK("provision", named("journaled", "size", "16Mi", "imageFeatures", "layering,exclusive-lock,journaling"))
	pool := func(name, more string) string {
		return host.WriteFile(name+".yaml", "name: limits\ntimeout: 10m\n"+ceph.Pool("keyFile: "+ceph.KeyFile+more))
	}
	t.Log(guest.Run(t, `export STOWAGE_POOL=`+pool("plain", "")+`
		stowage-lite mount m '{"name": "data"}' | grep 'set ms_mode in mapOptions'

		export STOWAGE_POOL=`+pool("secure", ", mapOptions: [ms_mode=secure, queue_depth=64]")+`
		stowage-lite mount m '{"name": "data"}'; [ "$(cat /sys/block/rbd0/mq/0/nr_tags)" = 64 ]
		grep precious m/file; printf encrypted >m/file; stowage-lite unmount m
		stowage-lite mount m '{"name": "journaled"}' | grep 'feature set mismatch'`,
		[]string{"rbd", "cbc", "aes_generic", "gcm", "ctr", "ghash_generic"}))
	dir := host.Mount("m", named("data"))
	require.Equal(t, "encrypted", host.Read(dir))
	host.Unmount(dir)
}

func TestAMountedExt4GrowsOnTheKernelsClientAndNBDInAGuest(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	host := harness.NewNamedDriver(t, "guest", cephPool(t))
	host.Seed("size", "64Mi")
	pool := func(mapper, more string) string {
		// An emulated guest that shares its cores needs minutes to load Ceph's tools.
		return host.WriteFile(mapper+".yaml", "name: guest\ntimeout: 10m\n"+ceph.Pool("mapper: "+mapper+", keyFile: "+ceph.KeyFile+more))
	}
	// On a busy machine those tools can outlast the lease on the labels, which no timeout lengthens. Such a call is repeated, as the kubelet would.
	guest.Run(t, `data='{"name": "data"}'
		stowage() {
			for _ in 1 2 3; do stowage-lite "$@" >reply && return; cat reply; grep -q 'rbd did not finish' reply; done
			return 1
		}
		grows() { stowage expandfs "$data" '' m "$1Mi" 0; [ $(($(stat -fc '%b * %S' m) >> 20)) -gt $(($1 * 3 / 4)) ]; }

		export STOWAGE_POOL=`+pool("kernel", ", mapOptions: [queue_depth=64]")+`
		stowage mount m "$data"; findmnt -no SOURCE m | grep /dev/rbd
		[ "$(cat /sys/block/rbd0/mq/0/nr_tags)" = 64 ]
		grep precious m/file; grows 128; printf kernel >m/file
		stowage unmount m; [ -z "$(ls /sys/bus/rbd/devices)" ]

		export STOWAGE_POOL=`+pool("nbd", "")+`
		stowage mount m "$data"; findmnt -no SOURCE m | grep /dev/nbd
		grows 256; printf ', nbd' >>m/file
		stowage unmount m; [ -z "$(pgrep rbd-nbd)" ]

		unset STOWAGE_POOL
		stowage mount m '{"name": "data", "size": "64Mi"}'; grows 256; stowage unmount m`, []string{"rbd", "nbd", "cbc", "aes_generic"})
	dir := host.Mount("m", named("data"))
	require.Equal(t, "kernel, nbd", host.Read(dir))
	host.Unmount(dir)
}
