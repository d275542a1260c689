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
