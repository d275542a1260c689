//go:build e2e && soak

package nodes

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

// newNode returns a node with the pools' files, and the start of a script for it.
func newNode(t *testing.T, pools map[string]string) (n *guest.Node, prelude string) {
	n = guest.NewNode(t)
	n.Add("etc/systemd/system/kubelet.service", harness.Run(t, "cat", "testdata/kubelet.service"))
	n.Add("root/node.sh", harness.Run(t, "cat", "testdata/node.sh"))
	for name, text := range pools {
		// An emulated guest that shares its cores needs minutes to load Ceph's tools.
		n.Add("root/"+name+".yaml", "name: "+name+"\ntimeout: 10m\n"+text)
	}
	return n, "pools='" + strings.Join(slices.Sorted(maps.Keys(pools)), " ") + `'
		. ./node.sh; systemctl start kubelet
	`
}

// useVolumes leaves pods running, with files open and writes that nothing has synced.
// Like databases, they take a while to stop, and write as they do.
const useVolumes = `[ "$(cat /proc/1/comm) $(stat -fc %T /sys/fs/cgroup)" = 'systemd cgroup2fs' ]
	for pool in $pools; do
		stowage --pool $pool.yaml install --plugin-dir $plugins; mount_volume $pool
		start_pod $pool 'trap "sleep 2; echo stopped >&3; exit" TERM; exec 3>log; echo started >&3; while :; do sleep 1000 & wait; done'
		await "grep started $(volume_dir $pool)/log"
	done

	kubelet 'setsid sleep 1000 & echo $! >/run/bystander'
	systemctl restart kubelet
	[ ! -e /proc/$(cat /run/bystander)/exe ]
	for pool in $pools; do echo restarted | dd of=$(volume_dir $pool)/synced conv=fsync; done

	sysctl vm.dirty_writeback_centisecs=0
	for pool in $pools; do seq 100000 >$(volume_dir $pool)/unsynced; done`

const findData = `for pool in $pools; do
		mount_volume $pool; cd $(volume_dir $pool)
		[ "$(cat synced)" = restarted ]; [ "$(md5sum <unsynced)" = "$(seq 100000 | md5sum)" ]; [ "$(echo $(cat log))" = 'started stopped' ]
		cd /root; unmount_volume $pool; stowage --pool $pool.yaml rm data
	done`

// trouble is how systemd says that it ran out of patience, and the kernel that it lost a write.
var trouble = regexp.MustCompile(`(?im)^.*(timed out|timeout|Waiting for process|Unable to finalize|I/O error|blocked for more than).*$`)

// reboot restarts the kubelet under the pools' pods, and then the node. While that is off, it calls inspect.
func reboot(t *testing.T, n *guest.Node, prelude string, inspect func()) {
	shutdown := n.Boot(prelude + useVolumes)
	require.Contains(t, shutdown, guest.NetworkDown)
	require.Contains(t, shutdown, "reboot: Power down")
	assert.Empty(t, trouble.FindAllString(shutdown, -1))
	requireClean(t, n.RootDisk, n.DataDisk)
	inspect()
	n.Boot(prelude + findData)
}

// requireClean fails for a filesystem that was not unmounted.
func requireClean(t *testing.T, images ...string) {
	t.Helper()
	for _, image := range images {
		require.NotContains(t, harness.Run(t, "dumpe2fs", "-h", image), "needs_recovery", image)
		harness.Run(t, "e2fsck", "-fn", image)
	}
}

func TestLocalVolumesUnderSystemd(t *testing.T) {
	n, prelude := newNode(t, map[string]string{
		"image": "backend: image\n", "image-apart": "backend: image\nroot: /srv\n",
		"dir": "backend: dir\n", "dir-apart": "backend: dir\nroot: /srv\n",
	})
	reboot(t, n, prelude, func() {
		for pool, at := range map[string]struct{ disk, root string }{"image": {n.RootDisk, "/var/lib/stowage"}, "image-apart": {n.DataDisk, "/"}} {
			image := filepath.Join(sandbox.Dir(t), pool)
			harness.Run(t, "debugfs", "-R", "dump "+filepath.Join(at.root, pool, "volumes", backends.Key(pool, "data"), "image")+" "+image, at.disk)
			requireClean(t, image)
		}
	})
}

func TestAFilesystemCheckOutlastsTheKubelet(t *testing.T) {
	n, prelude := newNode(t, map[string]string{"image": "backend: image\n"})
	n.Add("usr/local/sbin/e2fsck", "#!/bin/sh\n: >/run/checking; until [ -e /run/restarted ]; do sleep 0.5; done; /sbin/e2fsck \"$@\"; : >/run/checked\n")
	n.Boot(prelude + `stowage --pool image.yaml install --plugin-dir $plugins; mount_volume image; unmount_volume image
		debugfs -w -R 'ssv state 2' /var/lib/stowage/image/volumes/*/image; chmod +x /usr/local/sbin/e2fsck
		kubelet "$plugins/stowage~image/image mount /mnt '{\"name\": \"data\"}' &"
		await '[ -e /run/checking ]'; systemctl restart kubelet; : >/run/restarted; await '[ -e /run/checked ]'
		mount_volume image`)
}

func TestGlusterFSUnderSystemd(t *testing.T) {
	gluster := servers.GetGluster(t)
	n, prelude := newNode(t, map[string]string{"gluster": gluster.Pool("volume: gv0")})
	reboot(t, n, prelude, func() {
		markers, err := os.ReadDir(filepath.Join(gluster.Brick("gv0"), "gluster/volumes", backends.Key("gluster", "data"), "nodes"))
		require.NoError(t, err)
		assert.Empty(t, markers, "a node that is off keeps nobody from deleting the volume")
	})
}

func TestOnlyAShutdownStopsPodsAndItKeepsTheirData(t *testing.T) {
	gluster := servers.GetGluster(t)
	n, prelude := newNode(t, map[string]string{"shared": gluster.Pool("volume: gv0") + "inline: {}\n", "local": "backend: dir\n"})
	prelude += `scratch=$(dirname $(volume_dir shared))/scratch
		mount_scratch() { $plugins/stowage~shared/shared mount $scratch '` + harness.FromPod("shop", "scratch", "size", "16Mi", "ephemeral", "true") + `'; }
	`
	shutdown := n.Boot(prelude + `for pool in $pools; do stowage --pool $pool.yaml install --plugin-dir $plugins; mount_volume $pool; done
		start_pod shared 'trap "" TERM; exec 3>log; echo started >&3; sleep 1000'
		start_pod local 'trap exit TERM; sleep 1000 & wait'
		await "grep started $(volume_dir shared)/log"
		systemd-run --unit=copy --property=PrivateTmp=yes --property=DefaultDependencies=no sleep 1000
		mkdir /mnt/subpath; mount --bind $(volume_dir shared) /mnt/subpath

		stowage --pool shared.yaml shutdown 2>&1 | grep 'not shutting down'
		systemctl stop stowage-shutdown-shared
		mountpoint $(volume_dir shared); runc state shared | grep running

		mount_scratch; echo kept >$scratch/file; systemctl is-active stowage-shutdown-shared`)
	assert.Empty(t, trouble.FindAllString(shutdown, -1))
	early, _, _ := strings.Cut(shutdown, guest.NetworkDown)
	require.Contains(t, early, "volumes are released")
	require.Contains(t, early, "cri-containerd-shared.scope: Deactivated", "a pod that ignores SIGTERM is killed")
	require.NotRegexp(t, `cri-containerd-local\.scope|copy\.service`, early, "nothing else is stopped")
	n.Boot(prelude + `mount_scratch; grep kept $scratch/file`)
}

func TestCephUnderSystemd(t *testing.T) {
	ceph := servers.GetCeph(t)
	pools := map[string]string{}
	for _, mapper := range []string{"fuse", "kernel", "nbd"} {
		pools[mapper] = ceph.Pool("keyFile: /root/ceph.key, mapper: " + mapper)
	}
	n, prelude := newNode(t, pools)
	n.Add("root/ceph.key", ceph.Key)
	reboot(t, n, prelude+"modprobe -a rbd nbd\n", func() {
		for pool := range pools {
			key, image := backends.Key(pool, "data"), filepath.Join(sandbox.Dir(t), pool)
			ceph.Admin(t, "rbd export --no-progress "+key+" "+image)
			requireClean(t, image)
			assert.NotContains(t, ceph.Admin(t, "rados -p rbd lock info stowage_fence."+key+" stowage || true"), "cookie", "a node that is off keeps no other from the volume")
		}
	})
}
