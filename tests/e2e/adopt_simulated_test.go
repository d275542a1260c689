//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/clouds"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// simulated is the storage that only simulators stand for, with one volume each. It serves the first node.
type simulated struct {
	// sources has the source of each one's in-tree PV.
	sources map[string]string

	photon  *clouds.Photon
	flocker *clouds.Flocker
}

func (i installation) simulate() simulated {
	t, node := i.T, i.Nodes[0]
	machines := func() *clouds.Machines { return clouds.NewMachines(t, map[string]string{node.Name: "1"}) }
	s := simulated{photon: clouds.NewPhoton(t, machines()), flocker: clouds.NewFlocker(t, machines())}
	s.flocker.Enter = node.Enter()
	filled := func(name string, c *clouds.Cloud) string {
		id, file := c.AddDisk("legacy")
		content := sandbox.Dir(t)
		require.NoError(t, os.WriteFile(filepath.Join(content, "file"), []byte("from "+name), 0o644))
		harness.Run(t, "mkfs.ext4", "-qF", "-d", content, file, "16M")
		return id
	}
	filled("flocker", s.flocker.Cloud)
	s.sources = map[string]string{
		"flocker": "flocker: {datasetName: legacy}",
		"photon":  "photonPersistentDisk: {pdID: " + filled("photon", s.photon.Cloud) + ", fsType: ext4}",
		"quobyte": "quobyte: {registry: '" + clouds.QuobyteRegistry + "', volume: legacy, user: app, group: staff, tenant: shop}",
	}

	// Quobyte's client shows the volume only under the name that maps access as the PV asks.
	client := filepath.Join(sandbox.Dir(t), "mount.quobyte")
	require.NoError(t, os.WriteFile(client, []byte(clouds.QuobyteClient("/var/lib/quobyte")), 0o644))
	node.Shell(t, fmt.Sprintf(`mount --bind %s/class/block /sys/class/block
		mount -t tmpfs tmpfs /usr/local/sbin; install %s /usr/local/sbin
		mkdir -p '/var/lib/quobyte/app#staff@legacy'; cd /var/lib/quobyte/*; echo from quobyte >file`, s.photon.Sysfs(node.Name), client))
	t.Cleanup(func() { node.Shell(t, "umount --lazy /sys/class/block /usr/local/sbin") })
	return s
}

// fillIn does to a planned pool what its comment asks of the operator.
func (s simulated) fillIn(planned string) string {
	for standIn, pool := range map[string]string{"photon.invalid": s.photon.Pool, "flocker.invalid": s.flocker.Pool} {
		if strings.Contains(planned, standIn) {
			head, _, _ := strings.Cut(planned, "settings:")
			_, settings, _ := strings.Cut(pool, "settings:")
			return head + "settings:" + settings
		}
	}
	return planned
}
