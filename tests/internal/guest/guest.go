// Package guest boots Debian's kernel under qemu, for what the host's kernel
// lacks or forbids. The guest has the host's files, read-only, and reaches
// harness.HostIP.
package guest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const passed = "the script has passed"

// buildInitrd runs in an empty directory. $0 is the unpacked kernel, and the rest are modules.
const buildInitrd = `mkdir bin modules host; cp "$(command -v busybox)" bin
version=$(ls "$0/lib/modules")
modprobe --dirname "$0" --set-version "$version" --all --show-depends "$@" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
	while read -r module; do cp "$module" modules; basename "$module"; done >modules/order
find . | cpio --quiet --create --format=newc >../initrd`

const initScript = `#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod /modules/$module 2>/dev/null; done
ip link set lo up; ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0; ip route add default via 10.0.2.2
hostname guest
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
cd /host
mount -t proc proc proc; mount -t sysfs sysfs sys; mount -t devtmpfs dev dev; mount -t cgroup2 cgroup sys/fs/cgroup
ln -s /proc/self/fd/0 dev/stdin
for dir in run tmp var/lib var/log; do mount -t tmpfs tmpfs $dir; done
PATH=%s:/usr/sbin:/usr/bin:/sbin:/bin /bin/chroot /host /bin/sh -exc 'cd /run; . %s' && echo %s
/bin/poweroff -f
`

// Run requires a shell script to succeed in a new guest, with the modules
// loaded and the built programs on its PATH. It returns the guest's console.
func Run(t testing.TB, script string, modules []string, qemuFlags ...string) string {
	t.Helper()
	console, err := harness.Try(Command(t, script, modules, qemuFlags...))
	require.NoError(t, err)
	if !strings.Contains(console, passed) {
		t.Fatal(console)
	}
	return console
}

// Command returns the guest that Run would start. Its standard output is the console.
func Command(t testing.TB, script string, modules []string, qemuFlags ...string) *exec.Cmd {
	t.Helper()
	kernel := harness.Tool("guest")
	sandbox.Need(t, "qemu-system-x86_64", "cpio", "modprobe")
	dir := sandbox.Dir(t)
	root, scriptFile := filepath.Join(dir, "root"), filepath.Join(dir, "script")
	require.NoError(t, os.Mkdir(root, 0o755))
	require.NoError(t, os.WriteFile(scriptFile, []byte(script), 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(root, "init"), fmt.Appendf(nil, initScript, harness.Program(""), scriptFile, passed), 0o755))
	modules = append(strings.Fields("virtio_pci virtio_net 9pnet_virtio 9p crc32c_generic ext4 loop"), modules...)
	harness.Run(t, append([]string{"env", "-C", root, "sh", "-ec", buildInitrd, kernel}, modules...)...)

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Minute)
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, "qemu-system-x86_64", append([]string{"-accel", "tcg", "-m", "1536", "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", filepath.Join(kernel, "vmlinuz"), "-initrd", filepath.Join(dir, "initrd"), "-append", "console=ttyS0 quiet panic=-1 mitigations=off",
		"-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap", "-nic", "user,model=virtio-net-pci"}, qemuFlags...)...)
}
