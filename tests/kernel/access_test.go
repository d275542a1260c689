package kernel

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAnInlineVolumeIsPrivateToItsNamespace(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.Seed()
		banks := d.Mount("bank", fromPod("bank", "data", "size", "8Mi"))
		require.Empty(t, d.Read(banks), "it is not the provisioned volume of that name")
		d.Write(banks, "the bank's")
		shops := d.Mount("shop", fromPod("shop", "data", "size", "8Mi"))
		require.Empty(t, d.Read(shops))
		require.Equal(t, []string{"bank/data", "data", "shop/data"}, d.Names())

		for code, options := range map[string][]string{
			"Invalid": {
				fromPod("shop", "data", "size", "8Mi", "kuberneteſ.io/pod.namespace", "bank"),
				fromPod("shop", "data", "size", "8Mi", "Kubernetes.io/pod.namespace", "bank"),
				fromPod("shop", "bank/data"),
				fromPod("", "data"),
			},
			"Denied":   {fromPod("shop", "data"), fromPod("shop", "data", "size", "8Mi", "namespace", "bank")},
			"NotFound": {fromPod("shop", "other", "name", "bank/data")},
		} {
			for _, options := range options {
				d.Fails(code, "mount", d.Path("forged"), options)
			}
		}
		d.Unmount(banks, shops)
		require.Equal(t, "the bank's", d.Read(d.Mount("bank", fromPod("bank", "data", "size", "8Mi"))), "it outlives its pod")
		d.Unmount(banks)
	})
}

func TestAPlainNameBelongsToOneNamespace(t *testing.T) {
	d := newDriver(t, imagePool)
	onlyFor := func(name, owner, other string) {
		t.Helper()
		d.Unmount(d.Mount("m", fromPod(owner, name)))
		require.NotContains(t, d.Fails("Denied", "mount", d.Path("m"), fromPod(other, name)), `"`+owner+`"`)
		require.Equal(t, owner, d.Describe(name).Owner)
	}
	d.OK("provision", named("given", "size", "4Mi", "namespace", "bank"))
	d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "given"))
	onlyFor("given", "bank", "shop")

	d.OK("provision", named("unclaimed", "size", "4Mi"))
	d.OK("mountdevice", d.Path("global"), "", named("unclaimed"))
	d.Fails("Conflict", "mount", d.Path("m"), fromPod("bank", "unclaimed", "fsType", "xfs"))
	onlyFor("unclaimed", "shop", "bank")
	d.OK("unmountdevice", d.Path("global"))

	d.Seed()
	require.Contains(t, d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "data")), "stowage grant data shop")
	d.Text("grant", "data", "shop")
	onlyFor("data", "shop", "bank")
}

func TestMountNeverCreatesAPV(t *testing.T) {
	d := newDriver(t, imagePool)
	require.Contains(t, d.Fails("NotFound", "mount", d.Path("m"), fromPod("shop", "pv.1", "size", "8Mi")), "on this node")
	require.Empty(t, d.Volumes())
	require.NoDirExists(t, d.Path("m"))
}

func TestAnEphemeralVolumeEndsWithItsPod(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		dirOf := func(uid string) string { return "pods/" + uid + "/volumes/stowage~local/scratch" }
		options := func(uid string) string {
			return fromPod("shop", "scratch", "size", "8Mi", "ephemeral", "true", "kubernetes.io/pod.uid", uid)
		}
		first, second := d.Mount(dirOf("u1"), options("u1")), d.Mount(dirOf("u2"), options("u2"))
		d.Write(second, "the second's")
		require.Empty(t, d.Read(first))
		d.Unmount(first)
		require.Equal(t, []string{"shop/scratch/u2"}, d.Names())

		// A reboot, and then a failed mount, after which the kubelet removes the directory.
		require.NoError(t, unix.Unmount(second, 0))
		require.NoError(t, os.Remove(second))
		d.Text("gc")
		require.Equal(t, "the second's", d.Read(d.Mount(dirOf("u2"), options("u2"))))

		require.NoError(t, unix.Unmount(second, 0))
		require.NoError(t, os.RemoveAll(d.Path("pods/u2")))
		d.Text("gc")
		require.Empty(t, d.Names())

		d.WithFault("panic:opened").Fails("Internal", "mount", d.Path(dirOf("u3")), options("u3"))
		require.Empty(t, d.Names(), "no unmount follows a failed mount")
	})
}

func TestInlineVolumesStayWithinThePoolsBounds(t *testing.T) {
	d := newDriver(t, imagePool+"inline: {namespaces: [shop], maxSize: 16Mi, maxTotal: 40Mi}")
	require.Contains(t, d.Fails("Denied", "mount", d.Path("m"), fromPod("bank", "a", "size", "8Mi")), "inline.namespaces")
	require.Contains(t, d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "a", "size", "17Mi")), "inline.maxSize")

	d.Unmount(d.Mount("m", fromPod("shop", "a", "size", "8Mi")))
	dir := d.Mount("m", fromPod("shop", "a", "size", "16Mi"))
	require.Greater(t, capacity(t, dir), int64(12*mebibyte), "it grows when its size rises")
	d.Fails("Denied", "expandfs", named("a"), "", dir, "17Mi", "16Mi")
	d.Unmount(dir)

	var mounts, unmounts [][]string
	for i := range 8 {
		name := fmt.Sprint("v", i)
		mounts = append(mounts, []string{"mount", d.Path(name), fromPod("shop", name, "size", "8Mi")})
		unmounts = append(unmounts, []string{"unmount", d.Path(name)})
	}
	require.Equal(t, map[string]int{"": 3, "NoSpace": 5}, d.AtOnce(mounts...))
	require.Equal(t, map[string]int{"": 8}, d.AtOnce(unmounts...))
	d.OK("provision", named("provisioned", "size", "64Mi"))
}

func TestInlineDefaults(t *testing.T) {
	d := newDriver(t, imagePool)
	d.mountTmpfs(d.Root, "size=200m")
	d.Fails("NoSpace", "mount", d.Path("m"), fromPod("any", "a", "size", "21Mi"))
	d.Unmount(d.Mount("m", fromPod("any", "a", "size", "20Mi")))
	d.RequireNoLeftovers()

	d.WriteFile("pool.yaml", "name: plain\nbackend: dir")
	d.Fails("Denied", "mount", d.Path("m"), fromPod("any", "a", "size", "1Mi"))
}
