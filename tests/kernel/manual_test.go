package kernel

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/manual"
)

func TestTheManualsCommandsWork(t *testing.T) {
	d := newLoneDriver(t, "") // its copy of the mount table would hold other tests' volumes
	d.onDisk("4G", "mkfs.ext4")
	d.WriteFile("fast.yaml", manual.Examples(t, "yaml", "name: fast\n")[0])

	script := `sudo() { "$@"; }; PATH=$0:$PATH
mount --bind root /var/lib; mount -t tmpfs tmpfs /mnt; export STOWAGE_PLUGIN_DIR=$PWD/plugins
stowage install
`
	for _, example := range manual.Examples(t, "sh", "(sudo )?stowage ") {
		if !strings.Contains(example, "takeover") { // it needs Ceph, and is tested there
			script += example
		}
	}
	shell := exec.Command("unshare", "--mount", "sh", "-exc", script+"stowage ls", harness.Program(""))
	shell.Dir = d.Dir
	output, err := harness.Try(shell)
	require.NoError(t, err)
	require.Regexp(t, `(?s)album +\d+Mi.*app/state +16Mi.*db\.data +1Gi.*restored +64Mi.*trial +128Mi`, output)
}
