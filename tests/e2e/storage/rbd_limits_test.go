//go:build e2e && soak

package storage

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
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
	host.OK("provision", named("crowded", "size", "16Mi"))
	ceph.AddSnapshots(t, "rbd", backends.Key("limits", "crowded"), 511)
	pool := func(name, more string) string {
		return host.WriteFile(name+".yaml", "name: limits\ntimeout: 10m\n"+ceph.Pool("keyFile: "+ceph.KeyFile+more))
	}
	t.Log(guest.Run(t, `export STOWAGE_POOL=`+pool("plain", "")+`
		stowage-lite mount m '{"name": "data"}' | grep 'ms_mode'

		export STOWAGE_POOL=`+pool("secure", ", mapOptions: [ms_mode=secure]")+`
		stowage-lite mount m '{"name": "data"}'; grep precious m/file; printf encrypted >m/file; stowage-lite unmount m
		stowage-lite mount m '{"name": "journaled"}' | grep 'the kernel cannot map'
		stowage-lite mount m '{"name": "crowded"}' | grep 'the kernel cannot map'`,
		[]string{"rbd", "cbc", "aes_generic", "gcm", "ctr", "ghash_generic"}))
	dir := host.Mount("m", named("data"))
	require.Equal(t, "encrypted", host.Read(dir))
	host.Unmount(dir)
}
