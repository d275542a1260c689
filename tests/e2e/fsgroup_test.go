//go:build e2e

package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/servers"
)

func TestAnFSGroupCanWriteToGlusterFSAndRewritesNoFile(t *testing.T) {
	t.Parallel()
	p := newPool(t, "grouped-gluster", 1, servers.GetGluster(t).Pool("volume: gv0")+"inline: {}")
	member := func(name, group string) pod {
		return pod{Name: name, Node: p.node.Name, Volume: p.inline(`size: 16Mi, mode: "0700"`), Spec: "securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: " + group + "}"}
	}
	p.Run(member("first", "3000"))
	p.Exec("first", "umask 077; echo secret >/data/key")
	p.Run(member("second", "4000"))
	require.Equal(t, "0:4000 2770\n1000:3000 600\n1000:4000 644", p.Exec("second", "umask 022; touch /data/new; stat -c '%u:%g %a' /data /data/key /data/new"))
}
