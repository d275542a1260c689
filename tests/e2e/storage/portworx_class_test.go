//go:build e2e

package storage

import (
	"os"
	"testing"

	"github.com/libopenstorage/openstorage/api"
	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

const (
	claimLabel      = "kubernetes.io/claim.label/"
	claimAnnotation = "kubernetes.io/claim.annotation/"
	tokenSecret     = "openstorage.io/auth-secret-name"
)

func TestPortworxInTreeClasses(t *testing.T) {
	t.Parallel()
	server, d := servers.GetOpenstorage(t), harness.NewNamedDriver(t, "classes", portworxPool(t))
	gives := func(parameters harness.Options, check func(*api.VolumeSpec)) harness.Class {
		return harness.Class{Parameters: parameters, Check: func(v harness.Volume) { check(server.Volume(t, v.Key).Spec) }}
	}
	// Those of "Storage Classes" in Kubernetes' manual. The second and third classes have others of api/spec/spec_handler.go.
	documented := []string{"fs", "block_size", "repl", "priority_io", "io_priority", "snap_interval", "aggregation_level", "ephemeral"}
	d.RequireClasses("1Gi", documented,
		gives(harness.Options{
			"fs": "xfs", "block_size": "32", "repl": "2", "priority_io": "high", "snap_interval": "70", "aggregation_level": "2", "ephemeral": "false",
		}, func(s *api.VolumeSpec) {
			require.Equal(t, api.FSType_FS_TYPE_XFS, s.Format)
			require.Equal(t, api.CosType_HIGH, s.Cos)
			require.Equal(t, []int64{32 << 10, 2, 70, 2}, []int64{s.BlockSize, s.HaLevel, int64(s.SnapshotInterval), int64(s.AggregationLevel)})
			require.False(t, s.Ephemeral)
			require.Equal(t, "2", s.VolumeLabels["repl"], "Portworx reads parameters from there")
		}),
		gives(harness.Options{
			"io_priority": "medium", "block_size": "4096", "secret_key": "vault-key", "compressed": "true", "dedupe": "true", "cascaded": "true", "rack": "r1",
			"regions": "north", "placement_strategy": "spread", "mount_options": "noatime", "io_throttle_rd_iops": "100", "io_throttle_wr_bw": "20", "scale": "1",
			tokenSecret: "px-user-token",
		}, func(s *api.VolumeSpec) {
			require.Equal(t, api.CosType_MEDIUM, s.Cos)
			require.True(t, s.Encrypted && s.Compressed && s.Dedupe && s.Cascaded)
			require.Equal(t, []int64{4096, 100, 20}, []int64{s.BlockSize, int64(s.IoThrottle.ReadIops), int64(s.IoThrottle.WriteBwMbytes)})
			require.Contains(t, s.MountOptions.Options, "noatime")
			require.Subset(t, s.VolumeLabels, map[string]string{"racks": "r1", "regions": "north", "placement_strategy": "spread"})
		}),
		gives(harness.Options{
			"sharedv4": "true", "sharedv4_svc_type": "ClusterIP", "sharedv4_failover_strategy": "aggressive", "sharedv4_mount_options": "vers=4.1", "export_options": "ro",
		}, func(s *api.VolumeSpec) {
			require.Equal(t, api.Sharedv4ServiceSpec_CLUSTERIP, s.Sharedv4ServiceSpec.Type)
			require.Equal(t, api.Sharedv4FailoverStrategy_AGGRESSIVE, s.Sharedv4Spec.FailoverStrategy)
			require.Equal(t, "4.1 ro", s.Sharedv4MountOptions.Options["vers"]+" "+s.ExportSpec.ExportOptions)
		}),
		harness.Class{Parameters: harness.Options{"ephemeral": "true"}, Refusal: "options of a mount"},
		harness.Class{Parameters: harness.Options{"fs": "none"}, Refusal: "use ext4 or xfs"},
		harness.Class{Parameters: harness.Options{"parent": "gold"}, Refusal: "dataSource"},
		harness.Class{Parameters: harness.Options{"scale": "3"}, Refusal: "volumeClaimTemplates"},
		harness.Class{Parameters: harness.Options{"proxy_endpoint": "nfs://files"}, Refusal: "the option existing"},
		harness.Class{Parameters: harness.Options{"block_size": "1G"}, Refusal: "such as 4k"},
	)
}

// As GetAttributes said, in Kubernetes' pkg/volume/portworx/portworx.go.
func TestPortworxTakesAnFSGroupButIsNotRelabelled(t *testing.T) {
	t.Parallel()
	capabilities := harness.NewNamedDriver(t, "init", "backend: portworx").OK("init").Capabilities
	require.True(t, capabilities["fsGroup"])
	require.False(t, capabilities["selinuxRelabel"])
}

func TestAClaimCannotOverrideItsPortworxClass(t *testing.T) {
	t.Parallel()
	server, d := servers.GetOpenstorage(t), harness.NewNamedDriver(t, "labels", portworxPool(t))
	d.OK("provision", named("data", "size", "1Gi", "repl", "3", "secure", "true", "kubernetes.io/claim", "shop/db",
		claimLabel+"app", "db", claimLabel+"repl", "1", claimLabel+"secure", "false", claimLabel+"sticky", "true", claimLabel+"px/secret-key", "other",
		claimLabel+"pvc", "other", claimLabel+"namespace", "bank", claimLabel+tokenSecret, "other",
		claimAnnotation+"px/secret-name", "own-key", claimAnnotation+"px/secure", "false", claimAnnotation+"io_profile", "db", claimAnnotation+tokenSecret, "other"))
	labels := func() map[string]string { return server.Volume(t, backends.Key(d.Pool, "data")).Locator.VolumeLabels }
	t.Run("parameters", func(t *testing.T) {
		for _, key := range []string{"sticky", "px/secure", "io_profile"} {
			require.NotContains(t, labels(), key)
		}
		require.Subset(t, labels(), map[string]string{"app": "db", "repl": "3", "secure": "true"})
	})
	t.Run("Secrets", func(t *testing.T) {
		require.Subset(t, labels(), map[string]string{"pvc": "db", "namespace": "shop", "px/secret-name": "own-key"})
		require.NotContains(t, labels(), tokenSecret)
		require.NotContains(t, labels(), "px/secret-key")
		d.Text("bind", "data", "shop/renamed")
		require.Equal(t, "renamed", labels()["pvc"])
	})
	d.OK("delete", named("data"))
}

// The server would make the volume with that token, and then let nobody without it change its labels: see setWithAuth.
func TestAPortworxPoolWithNoTokenRefusesThatOfAClassOrAClaim(t *testing.T) {
	t.Parallel()
	server, d := servers.GetOpenstorage(t), harness.NewNamedDriver(t, "tokenless", "backend: portworx")
	for _, naming := range [][2]string{{tokenSecret, "tenant"}, {"labels", tokenSecret + "=tenant"}, {claimAnnotation + tokenSecret, "tenant"}} {
		require.Contains(t, d.Fails("Invalid", "provision", named("data", "size", "1Gi", "kubernetes.io/claim", "shop/db", naming[0], naming[1])), "tokenFile")
	}
	require.NotContains(t, server.Volumes(t), backends.Key(d.Pool, "data"))
}

// The server then leaves it out of a list: see enumerateWithAuth in api/server/middleware_auth.go.
func TestAPortworxVolumeWhoseSecretHasGoneIsNotAbsent(t *testing.T) {
	t.Parallel()
	server, owner, d := servers.GetOpenstorage(t), harness.NewNamedDriver(t, "tenant", portworxPool(t)), harness.NewNamedDriver(t, "tenant", "backend: portworx")
	key, secret := backends.Key(d.Pool, "data"), server.AddSecret(t, "tenant")
	owner.OK("provision", named("data", "size", "1Gi", "labels", tokenSecret+"=tenant"))
	dir := d.Mount("m", fromPod("shop", "static.pv", "existing", key))
	require.NoError(t, os.Remove(secret))
	d.Unmount(dir)
	require.NotEqual(t, api.VolumeState_VOLUME_STATE_ATTACHED, server.Volume(t, key).State)
	d.Fails("Denied", "delete", named("data"))
	owner.OK("delete", named("data"))
}

func TestAPortworxVolumeThatIsAttachedOnlyInternallyIsDeleted(t *testing.T) {
	t.Parallel()
	server, d := servers.GetOpenstorage(t), harness.NewNamedDriver(t, "internal", portworxPool(t))
	d.OK("provision", named("data", "size", "1Gi", "labels", "osdserver/attached-internally=true"))
	require.Equal(t, api.VolumeState_VOLUME_STATE_ATTACHED, server.Volume(t, backends.Key(d.Pool, "data")).State)
	d.OK("delete", named("data"))
	require.Empty(t, d.Volumes())
}

func TestAPortworxGrowthIsReadBack(t *testing.T) {
	t.Parallel()
	d := harness.NewNamedDriver(t, "stunted", portworxPool(t))
	d.OK("provision", named("data", "size", "1Gi", "labels", "osdserver/ignores-growth=true"))
	require.Contains(t, d.Fails("Unavailable", "expandvolume", named("data"), "", "2Gi", "1Gi"), "still has 1Gi")
	d.OK("delete", named("data"))
}
