//go:build e2e

package storage

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
)

// install returns the driver as the kubelet runs it, and the command that installs a pool.
func install(d harness.Driver) (installed harness.Driver, command []string) {
	command = []string{"install", "--plugin-dir", d.Path("plugins"), "-ojson"}
	d.Text(command...)
	d.Argv, d.Env = []string{d.Path("plugins/stowage~"+d.Pool, d.Pool)}, nil
	return d, command
}

func TestEmptyStorageAtThePoolsAddressIsRefused(t *testing.T) {
	t.Parallel()
	ceph, gluster := servers.GetCeph(t), servers.GetGluster(t)
	gluster.Create(t, "replaced")
	for backend, c := range map[string]struct {
		pool, elsewhere string
		empty           func()
	}{
		"rbd": {cephPool(t), strings.Replace(cephPool(t), "mapper:", "pool: other, mapper:", 1), func() {
			ceph.Admin(t, "rbd rm --no-progress "+backends.Key("replaced", "data")+"; rados -p rbd rm stowage_pool.replaced")
		}},
		"glusterfs": {gluster.Pool("volume: replaced, quota: false"), gluster.Pool("volume: gv0"), func() {
			other := harness.NewNamedDriver(t, "admin", gluster.Pool(""))
			share := other.Mount("share", named("share.pv", "existing", "replaced"))
			harness.Run(t, "rm", "-r", share+"/replaced")
			other.Unmount(share)
		}},
	} {
		t.Log(backend)
		admin := harness.NewNamedDriver(t, "replaced", c.pool)
		d, reinstall := install(admin)
		d.Seed()
		moved := admin.With("STOWAGE_POOL=" + admin.WriteFile("moved.yaml", "name: replaced\n"+c.elsewhere))
		require.Contains(t, moved.Fails("Conflict", reinstall...), "lose sight")

		c.empty()
		for _, args := range [][]string{{"delete", named("data")}, {"mount", d.Path("m"), named("data", "size", "16Mi")}, {"ls", "-ojson"}} {
			require.Contains(t, d.Fails("Unavailable", args...), "not the one that held")
		}
		admin.Fails("Unavailable", reinstall...)
		require.Contains(t, d.Doctor(), "fault identity")
		admin.Text(append(reinstall, "--new-storage")...)
		require.Empty(t, d.Volumes())
	}
}

func TestTwoNodesChangeAnImagesLabelsInTurn(t *testing.T) {
	t.Parallel()
	ceph := servers.GetCeph(t)
	a, b := harness.NewNamedDriver(t, "labels", cephPool(t)), harness.NewNamedDriver(t, "labels", cephPool(t))
	a.Seed()
	meta := func(verb string) string {
		return "rbd image-meta " + verb + " " + backends.Key("labels", "data") + " stowage"
	}
	ceph.Admin(t, meta("set")+` "$(`+meta("get")+` | sed 's/"name"/"later":"kept",&/')"`)

	grant := a.WithFault("stop:labels-read").Command("grant", "data", "shop")
	require.NoError(t, grant.Start())
	harness.AwaitStopped(t, grant.Process.Pid)
	expand := []string{"expandvolume", named("data"), "", "32Mi", "16Mi"}
	impatient(b).Fails("Unavailable", expand...)
	require.NoError(t, grant.Process.Signal(unix.SIGCONT))
	require.NoError(t, grant.Wait())
	b.OK(expand...)
	b.Text("gc")
	require.Regexp(t, `"growing":true.*"later":"kept".*"owner":"shop"`, ceph.Admin(t, meta("get")))
}

// It runs alone, since its copy of the mount table would hold other tests' volumes.
func TestAGlusterVolumeIsNotDeletedWhileAnyNodeOrContainerHasIt(t *testing.T) {
	a, b := onNode(glusterDriver(t, "in-use"), "node-a"), onNode(glusterDriver(t, "in-use"), "node-b")
	a.Seed()
	dir := a.Mount("m", named("data"))
	require.Contains(t, b.Fails("InUse", "delete", named("data")), "nodes/node-a-")

	container := exec.Command("unshare", "--mount", "sh", "-c", `: >"$0"; exec sleep 600`, a.Path("started"))
	require.NoError(t, container.Start())
	harness.Await(t, func() error { _, err := os.Stat(a.Path("started")); return err })
	a.Unmount(dir)
	require.Contains(t, a.Fails("InUse", "delete", named("data")), "for process")
	require.Contains(t, b.Fails("InUse", "delete", named("data")), "nodes/node-a-")
	require.NoError(t, container.Process.Kill())
	_ = container.Wait()

	a.Text("gc")
	require.Empty(t, harness.Run(t, "ls", "-A", filepath.Join(a.PoolPath(), "leaving")))
	b.OK("delete", named("data"))
}

func TestAMountedExt4GrowsByAnyFactorInAGuest(t *testing.T) {
	t.Parallel()
	guest.Run(t, `printf 'name: p\nbackend: image\nroot: /run/root\nsettings: {thin: true, keepFree: 0}\n' >pool.yaml
		export STOWAGE_POOL=/run/pool.yaml; data='{"name": "data"}'
		mkdir released
		printf '#!/bin/sh\nexec %s -O ^meta_bg,resize_inode $(echo "$@" | sed "s/-O [^ ]*//")\n' $(command -v mkfs.ext4) >released/mkfs.ext4
		chmod +x released/mkfs.ext4
		for tools in /run/released /nowhere; do
			PATH=$tools:$PATH stowage-lite mount m '{"name": "data", "size": "32Mi"}'
			sum=$(head -c 20M /dev/urandom | tee m/big | md5sum)
			stowage-lite expandfs "$data" '' m 100Gi 32Mi
			[ $(($(stat -fc '%b * %S' m) >> 30)) -gt 95 ]
			stowage-lite unmount m; e2fsck -fn root/p/volumes/data-*/image
			image=$(head -c 64M root/p/volumes/data-*/image | md5sum)
			stowage-lite mount m '{"name": "data", "readOnly": true}'; [ "$(md5sum <m/big)" = "$sum" ]; stowage-lite unmount m
			[ "$(head -c 64M root/p/volumes/data-*/image | md5sum)" = "$image" ]
			stowage-lite mount m '{"name": "data", "readOnly": true}'; stowage-lite mount w "$data"; touch w/new
			stowage-lite unmount m; stowage-lite unmount w; stowage-lite delete "$data"
		done`, nil)
}

// It runs alone, since its copy of the mount table would hold other tests' volumes.
func TestAPodStopsThoughAnotherContainerHasACopyOfItsMount(t *testing.T) {
	a, b := onNode(harness.NewNamedDriver(t, "copies", cephPool(t)), "node-a"), onNode(harness.NewNamedDriver(t, "copies", cephPool(t)), "node-b")
	dir := a.Mount("pods/uid/volumes/stowage~copies/data", named("data", "size", "16Mi"))
	a.Write(dir, "precious")
	start := func(name, script string) (stop func()) {
		container := exec.Command("unshare", "--mount", "sh", "-ec", script+`; : >"$0"; exec sleep 600`, a.Path(name), dir)
		require.NoError(t, container.Start())
		harness.Await(t, func() error { _, err := os.Stat(a.Path(name)); return err })
		return func() {
			_ = container.Process.Kill()
			_ = container.Wait()
		}
	}
	defer start("log-collector", "true")()
	stopUser := start("user", `mount --bind "$1" /mnt`)
	defer stopUser()

	a.Fails("InUse", "unmount", dir)
	require.Equal(t, "750", harness.Run(t, "stat", "-c", "%a", dir), "without the directory, the kubelet would not call again")
	b.Fails("InUse", "mount", b.Path("m"), named("data"))
	stopUser()
	a.Unmount(dir)
	b.RequireSeed()
}
