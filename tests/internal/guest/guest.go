// Package guest boots Debian's kernel under qemu, to test what the host's kernel lacks or forbids. Every guest can
// reach harness.HostIP. A guest from [Run] sees the host's files, read-only. A [Node] has its own disks, and systemd.
package guest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const (
	passed    = "the script has passed"
	hostFiles = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
)

// buildInitrd runs in an empty directory. $0 is the unpacked kernel, $1 is busybox, and the rest are modules.
const buildInitrd = `mkdir bin modules host; cp "$(command -v "$1")" bin; shift
version=$(ls "$0/lib/modules")
modprobe --dirname "$0" --set-version "$version" --all --show-depends "$@" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
	while read -r module; do cp "$module" modules; basename "$module"; done >modules/order
find . | cpio --quiet --create --format=newc >../initrd`

const loadModules = `#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod /modules/$module 2>/dev/null; done
`

// runScript takes the root, the programs' directory, the script and what to say if that succeeds.
const runScript = `ip link set lo up; ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0; ip route add default via 10.0.2.2
hostname guest
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
cd /host%s
mount -o bind /host/var/tmp var/tmp
mount -t proc proc proc; mount -t sysfs sysfs sys; mount -t devtmpfs dev dev; mount -t cgroup2 cgroup sys/fs/cgroup
ln -s /proc/self/fd/0 dev/stdin
for dir in run tmp var/lib var/log; do mount -t tmpfs tmpfs $dir; done
PATH=%s:/usr/sbin:/usr/bin:/sbin:/bin /bin/chroot . /bin/sh -exc 'cd /run; . %s' && echo %s
/bin/poweroff -f
`

// machine is what differs between architectures.
type machine struct {
	qemu                            []string
	console                         string
	kernel, busybox, root, programs string
}

func amd64() machine {
	return machine{
		qemu: []string{"qemu-system-x86_64"}, console: "ttyS0",
		kernel: harness.Tool("guest"), busybox: "busybox", root: "/", programs: harness.Program(""),
	}
}

func arm64() machine {
	root := harness.Tool("arm64")
	return machine{
		qemu: []string{"qemu-system-aarch64", "-machine", "virt", "-cpu", "cortex-a72"}, console: "ttyAMA0",
		kernel: root, busybox: filepath.Join(root, "bin/busybox"), root: root, programs: harness.Program("arm64"),
	}
}

// Run requires a shell script to succeed in a new guest, with the modules
// loaded and the built programs on its PATH. It returns the guest's console.
func Run(t testing.TB, script string, modules []string, qemuFlags ...string) string {
	t.Helper()
	return requirePass(t, Command(t, script, modules, qemuFlags...))
}

// RunOnARM64 is Run with that architecture's kernel, tools and build.
func RunOnARM64(t testing.TB, script string) string {
	t.Helper()
	sandbox.Need(t, arm64().busybox)
	return requirePass(t, arm64().script(t, script, nil))
}

func requirePass(t testing.TB, qemu *exec.Cmd) string {
	t.Helper()
	console, err := harness.Try(qemu)
	require.NoError(t, err)
	if !strings.Contains(console, passed) {
		t.Fatal(console)
	}
	return console
}

// Command returns the guest that Run would start. Its standard output is the console.
func Command(t testing.TB, script string, modules []string, qemuFlags ...string) *exec.Cmd {
	t.Helper()
	return amd64().script(t, script, modules, qemuFlags...)
}

func (m machine) script(t testing.TB, script string, modules []string, qemuFlags ...string) *exec.Cmd {
	t.Helper()
	file := filepath.Join(sandbox.Dir(t), "script")
	require.NoError(t, os.WriteFile(file, []byte(script), 0o644))
	return m.boot(t, fmt.Sprintf(runScript, m.root, m.programs, file, passed), "",
		append(strings.Fields("virtio_net 9pnet_virtio 9p loop"), modules...),
		append([]string{"-virtfs", hostFiles}, qemuFlags...))
}

// boot returns a guest whose first process loads the modules, and then runs the script init.
func (m machine) boot(t testing.TB, init, kernelFlags string, modules, qemuFlags []string) *exec.Cmd {
	t.Helper()
	sandbox.Need(t, m.qemu[0], "cpio", "modprobe")
	dir := sandbox.Dir(t)
	root := filepath.Join(dir, "root")
	require.NoError(t, os.Mkdir(root, 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(root, "init"), []byte(loadModules+init), 0o755))
	harness.Run(t, append([]string{"env", "-C", root, "sh", "-ec", buildInitrd, m.kernel, m.busybox, "virtio_pci", "crc32c_generic", "ext4"}, modules...)...)

	limit := 20 * time.Minute
	if harness.Soaking() {
		limit = 12 * time.Hour
	}
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, m.qemu[0], slices.Concat(m.qemu[1:], []string{
		"-accel", "tcg", "-m", "1536", "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot", "-nic", "user,model=virtio-net-pci",
		"-kernel", filepath.Join(m.kernel, "vmlinuz"), "-initrd", filepath.Join(dir, "initrd"),
		"-append", "console=" + m.console + " quiet panic=-1 mitigations=off " + kernelFlags,
	}, qemuFlags)...)
}
