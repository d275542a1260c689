package guest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// NetworkDown is printed on a node's console once it has lost its address.
const NetworkDown = "the network is down"

// startSystemd takes a directory of the host's, whose files it first copies to the root disk.
const startSystemd = `mkdir -p /disk /dev; mount -t devtmpfs dev /dev; mount -t ext4 /dev/vda /disk
mount -t 9p -o trans=virtio,version=9p2000.L,ro,msize=512000 host /host; cp -R /host%s/* /disk; umount /host
exec switch_root /disk /sbin/init
`

// All that systemd and its services say goes to the kernel's log, and so in order to the console.
const nodeFlags = "net.ifnames=0 printk.devkmsg=on systemd.log_target=kmsg systemd.log_level=info systemd.show_status=no " +
	"systemd.journald.forward_to_kmsg=1 systemd.journald.max_level_kmsg=debug systemd.getty_auto=no " +
	"systemd.mask=timers.target systemd.mask=getty.target systemd.mask=rbdmap.service systemd.mask=e2scrub_reap.service "

var nodeFiles = map[string]string{
	"etc/hostname": "node\n",
	"etc/fstab":    "/dev/vda / ext4 defaults 0 0\n/dev/vdb /srv ext4 defaults 0 0\n",
	"etc/network/interfaces": `auto lo eth0
iface lo inet loopback
iface eth0 inet static
	address 10.0.2.15/24
	gateway 10.0.2.2
	post-down echo ` + NetworkDown + ` >/dev/kmsg
`,
	"etc/systemd/system/test.service": `[Unit]
Wants=multi-user.target
After=multi-user.target
SuccessAction=poweroff
FailureAction=poweroff
[Service]
Type=oneshot
ExecStart=dmesg --console-level debug
ExecStart=sh -ex /root/script
ExecStart=sh -c 'echo ` + passed + ` >/dev/kmsg'
WorkingDirectory=/root
`,
}

// Node is a Debian guest that boots systemd. Its disks persist from one boot to the next.
type Node struct {
	// RootDisk and DataDisk are files. The second is mounted at /srv.
	RootDisk, DataDisk string

	t     testing.TB
	added string
	boots int
}

// NewNode returns a node that has the lite build as /usr/local/bin/stowage.
func NewNode(t testing.TB) *Node {
	t.Helper()
	sandbox.Need(t, harness.Tool("node/usr/bin/systemctl"))
	dir := sandbox.Dir(t)
	n := &Node{RootDisk: filepath.Join(dir, "root"), DataDisk: filepath.Join(dir, "data"), t: t, added: filepath.Join(dir, "added")}
	harness.Run(t, "mkfs.ext4", "-q", "-d", harness.Tool("node"), n.RootDisk, "8G")
	harness.Run(t, "mkfs.ext4", "-q", n.DataDisk, "8G")
	harness.Run(t, "install", "-D", harness.Program("stowage-lite"), filepath.Join(n.added, "usr/local/bin/stowage"))
	for path, text := range nodeFiles {
		n.Add(path, text)
	}
	return n
}

// Add gives the node a file at its next boot.
func (n *Node) Add(path, text string) {
	n.t.Helper()
	path = filepath.Join(n.added, path)
	require.NoError(n.t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(n.t, os.WriteFile(path, []byte(text), 0o644))
}

// Boot requires a shell script to succeed once the node is up. It has systemd
// power the node off, and returns the console from the end of the script on.
func (n *Node) Boot(script string, kernelFlags ...string) (shutdown string) {
	n.t.Helper()
	n.Add("root/script", script)
	qemu := amd64().boot(n.t, fmt.Sprintf(startSystemd, n.added), nodeFlags+"systemd.unit=test.service "+strings.Join(kernelFlags, " "),
		strings.Fields("virtio_blk 9pnet_virtio 9p"),
		[]string{"-virtfs", hostFiles, "-drive", "if=virtio,format=raw,file=" + n.RootDisk, "-drive", "if=virtio,format=raw,file=" + n.DataDisk})
	n.boots++
	log, err := os.Create(harness.LogFile(fmt.Sprint(strings.ReplaceAll(n.t.Name(), "/", "-"), "-", n.boots)))
	require.NoError(n.t, err)
	defer log.Close()
	qemu.Stdout, qemu.Stderr = log, log
	err = qemu.Run()
	console := harness.Run(n.t, "cat", log.Name())
	_, shutdown, hasPassed := strings.Cut(console, passed)
	if err != nil || !hasPassed {
		n.t.Fatal(err, console)
	}
	require.NoError(n.t, os.RemoveAll(n.added))
	return shutdown
}
