package kernel

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/sandbox"
)

func TestPoolsOfEveryFormatVersionOpenWhole(t *testing.T) {
	sandbox.Need(t, "xfs_growfs")
	archives, _ := filepath.Glob("testdata/pools-v*.tar.gz")
	require.NotEmpty(t, archives)
	for _, archive := range archives {
		t.Run(filepath.Base(archive), func(t *testing.T) {
			d := newDriver(t, "")
			run(t, "tar", "-C", d.Dir, "-xzpf", archive)
			require.NoError(t, os.Rename(d.Path("stowage"), d.Root))
			for _, d.Pool = range []string{"dirs", "images"} {
				pool := driver{d.With("STOWAGE_POOL=" + d.Path(d.Pool+".yaml"))}
				requireStoredVolumes(t, pool)
				if d.Pool == "images" {
					requireStoredImages(t, pool)
				}
				if d.Pool == "images" && filepath.Base(archive) != "pools-v1.tar.gz" {
					requireStoredRawVolume(t, pool)
				}
				pool.Text("gc")
				pool.RequireNoLeftovers()
			}
		})
	}
}

func requireStoredVolumes(t *testing.T, d driver) {
	require.Subset(t, d.Names(), []string{"owned", "pv.grown", "shop/inline"})
	require.EqualValues(t, 16*mebibyte, d.Describe("pv.grown").Size)
	d.Fails("Denied", "mount", d.Path("m"), fromPod("other", "owned"))
	for name, more := range map[string][]string{"owned": nil, "pv.grown": nil, "inline": {"size", "4Mi"}} {
		dir := d.Mount(name, fromPod("shop", name, more...))
		require.Equal(t, name+"\n", d.Read(dir))
		if name == "owned" {
			require.Equal(t, "750\n", run(t, "stat", "-c%a", dir))
		}
		require.Greater(t, capacity(t, dir), map[string]int64{"pv.grown": 8 * mebibyte}[name])
		d.Unmount(dir)
	}
}

func requireStoredImages(t *testing.T, d driver) {
	d.OK("provision", named("restored", "fromSnapshot", "monday"))
	for name, content := range map[string]string{"xfs": "xfs\n", "restored": "owned\n"} {
		dir := d.Mount(name, named(name))
		require.Equal(t, content, d.Read(dir))
		d.Unmount(dir)
	}
}

func requireStoredRawVolume(t *testing.T, d driver) {
	d.Fails("Conflict", "mount", d.Path("m"), named("raw"))
	device := d.Mount("raw", named("raw", "volumeMode", "Block"))
	require.Equal(t, "raw\n", run(t, "head", "-c4", device))
	d.Unmount(device)
}
