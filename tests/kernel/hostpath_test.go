package kernel

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

// The provisioner in pkg/volume/hostpath/host_path.go of Kubernetes 1.24 reads no parameter. path and type are its PVs' fields.
func TestAClassOfTheInTreeHostPathPlugin(t *testing.T) {
	d := newDriver(t, dirPool)
	d.RequireClasses("1Mi", []string{"path", "type"},
		harness.Class{Check: func(v harness.Volume) { require.DirExists(t, d.PoolPath("volumes", v.Key, "data")) }},
		harness.Class{Check: func(v harness.Volume) { require.DirExists(t, d.PoolPath("volumes", v.Key, "data")) }, Parameters: harness.Options{"type": "DirectoryOrCreate"}},
		harness.Class{Refusal: "root in pool.yaml", Parameters: harness.Options{"path": "/srv/data"}},
		harness.Class{Refusal: "hostPath", Parameters: harness.Options{"type": "Socket"}},
	)
}
