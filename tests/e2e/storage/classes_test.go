//go:build e2e

package storage

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

// The parameters are those of Provision in pkg/volume/rbd/rbd.go of Kubernetes 1.24.
func TestAClassOfTheInTreeRBDPlugin(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	documented := strings.Fields("monitors adminId adminSecretName adminSecretNamespace pool userId userSecretName userSecretNamespace keyring fsType imageFormat imageFeatures")
	holds := func(fsType string) func(harness.Volume) {
		return func(v harness.Volume) {
			require.Regexp(t, `(?s)format: 2\n.*features: layering\n`, ceph.Admin(t, "rbd info rbd/"+v.Key))
			require.Equal(t, fsType, v.FSType)
		}
	}
	harness.NewNamedDriver(t, "classes", cephPool(t)).RequireClasses("300Mi", documented,
		harness.Class{Check: holds("xfs"), Parameters: harness.Options{
			"monitors": "192.0.2.9:6789, " + harness.HostIP + ":6789", "adminId": "admin", "adminSecretName": "ceph-secret", "adminSecretNamespace": "kube-system",
			"pool": "rbd", "userId": "kube", "userSecretName": "ceph-secret-user", "userSecretNamespace": "default",
			"fsType": "xfs", "imageFormat": "2", "imageFeatures": "layering",
		}},
		harness.Class{Check: holds("ext4"), Parameters: harness.Options{"monitors": harness.HostIP, "adminid": "kube", "keyring": "/etc/ceph/keyring"}},
		harness.Class{Refusal: "the setting monitors", Parameters: harness.Options{"monitors": "192.0.2.9:6789"}},
		harness.Class{Refusal: "the setting monitors", Parameters: harness.Options{"monitors": harness.HostIP + ":6791"}},
		harness.Class{Refusal: "the setting pool", Parameters: harness.Options{"pool": "other"}},
		harness.Class{Refusal: "the setting user", Parameters: harness.Options{"userId": "admin"}},
		harness.Class{Refusal: "the setting user", Parameters: harness.Options{"adminId": "other"}},
		harness.Class{Refusal: "use 2", Parameters: harness.Options{"imageFormat": "1"}},
		harness.Class{Refusal: "ext4 or xfs", Parameters: harness.Options{"fsType": "ext3"}},
	)
	keyless := harness.NewNamedDriver(t, "classes", ceph.Pool("mapper: fuse"))
	require.Contains(t, keyless.Fails("Invalid", "provision", named("data", "size", "16Mi", "userSecretName", "ceph-secret-user")), "keyFile")
}

// The parameters are those of parseClassParameters in pkg/volume/glusterfs/glusterfs.go of Kubernetes 1.24.
func TestAClassOfTheInTreeGlusterFSPlugin(t *testing.T) {
	t.Parallel()
	brick := servers.GetGluster(t).Brick("gv0")
	documented := strings.Fields(`resturl restauthenabled restuser restuserkey secretName secretNamespace clusterid
		gidMin gidMax volumetype volumeoptions volumenameprefix snapfactor customepnameprefix`)
	hasGroup := func(gid string) func(harness.Volume) {
		return func(v harness.Volume) {
			require.Equal(t, gid, harness.Run(t, "stat", "-c", "%g", filepath.Join(brick, "classes/volumes", v.Key, "data")))
		}
	}
	glusterDriver(t, "classes").RequireClasses("8Mi", documented,
		harness.Class{Check: hasGroup("40000"), Parameters: harness.Options{
			"resturl": "http://heketi.invalid:8081", "clusterid": "630372ccdc720a92c681fb928f27b53f", "restauthenabled": "true", "restuser": "admin",
			"secretNamespace": "default", "secretName": "heketi-secret", "gidMin": "40000", "gidMax": "50000",
			"volumenameprefix": "dept", "snapfactor": "10", "customepnameprefix": "dbstorage",
		}},
		harness.Class{Check: hasGroup("2000"), Parameters: harness.Options{"resturl": "http://heketi.invalid", "restuserkey": "password", "volumetype": "none"}},
		harness.Class{Refusal: "the setting volume", Parameters: harness.Options{"volumetype": "replicate:3"}},
		harness.Class{Refusal: "gluster volume set", Parameters: harness.Options{"volumeoptions": "client.ssl on, server.ssl on"}},
	)
}
