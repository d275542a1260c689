package kernel

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/sandbox"
)

const thinPool = "backend: image\nsettings: {thin: true, keepFree: 0}\n"

// offline returns the driver without the capability that growing a mounted ext4 needs.
func (d driver) offline() driver {
	return driver{d.Under("/usr/bin/setpriv", "--bounding-set=-sys_resource")}
}

// withReleasedLayout makes ext4 as the first release did, with a descriptor table that can fill up.
func (d driver) withReleasedLayout() driver {
	return driver{d.WithTool("mkfs.ext4", `exec $REAL -O ^meta_bg,resize_inode $(echo "$@" | /bin/sed 's/-O [^ ]*//')`)}
}

// crowd makes the volume "data" as awkward as can be: full, with no free inode,
// and with a file named lost+found. It returns the check that all of it is there.
func (d driver) crowd(size string) (requireWhole func(dir string)) {
	dir := d.Mount("m", named("data", "size", size))
	const sum = `cd "$0"; md5sum big lost+found; ls | grep -c '^[0-9]'`
	want := run(d.T, "sh", "-c", `cd "$0"; echo mine >lost+found; seq 20000 | xargs touch 2>/dev/null; rm 1; head -c 64M /dev/urandom >big 2>/dev/null;`+sum, dir)
	d.Unmount(dir)
	return func(dir string) {
		d.T.Helper()
		require.Equal(d.T, want, run(d.T, "sh", "-c", sum, dir))
	}
}

func TestAnyFactorOfGrowthLeavesASoundFilesystem(t *testing.T) {
	t.Parallel()
	for _, sizes := range [][2]int64{{2, 3}, {8, 40_000}, {32, 129}, {32, 200_000}, {32, 3_000_000}} {
		t.Run(fmt.Sprint(sizes), func(t *testing.T) {
			d := newDriver(t, thinPool).offline()
			requireWhole := d.crowd(fmt.Sprint(sizes[0], "Mi"))
			d.OK("expandvolume", named("data"), "", fmt.Sprint(sizes[1], "Mi"), "0")
			dir := d.Mount("m", named("data"))
			requireWhole(dir)
			require.False(t, d.Describe("data").Growing)
			require.Greater(t, capacity(t, dir), sizes[1]*mebibyte*4/10)
			d.Unmount(dir)
			requireSound(t, d.image(), "ext4")
		})
	}
	t.Run("xfs", func(t *testing.T) {
		sandbox.Need(t, "mkfs.xfs")
		d := newDriver(t, thinPool)
		d.Seed("size", "300Mi", "fsType", "xfs")
		d.OK("expandfs", named("data"), "", "", "100Gi", "0")
		d.RequireSeed()
		requireSound(t, d.image(), "xfs")
	})
}

func TestAReleasedVolumeGrowsToItsLimitAndNamesIt(t *testing.T) {
	d := newDriver(t, thinPool+"inline: {maxTotal: 1Ti}").offline()
	requireWhole := d.withReleasedLayout().crowd("32Mi")
	require.Contains(t, d.Fails("Invalid", "expandvolume", named("data"), "", "200Gi", "32Mi"), "32Gi and no further")
	require.Contains(t, d.Fails("Invalid", "expandfs", named("data"), "", "", "200Gi", "32Mi"), "32Gi and no further")
	require.EqualValues(t, 32*mebibyte, d.Describe("data").Size)

	// The released driver grew the storage whatever the size.
	d.editEntry(func(entry map[string]any) { entry["size"], labelsOf(entry)["growing"] = 200<<30, true })
	require.NoError(t, os.Truncate(d.image(), 200<<30))
	for range 2 {
		dir := d.Mount("m", named("data"))
		requireWhole(dir)
		require.InDelta(t, 32<<30, capacity(t, dir), 1<<30)
		d.Unmount(dir)
	}
	requireSound(t, d.image(), "ext4")
	require.Contains(t, d.Doctor(), "warning growth")
	require.Contains(t, d.Text("describe", "data"), "cannot safely grow past 32Gi")
}

func TestAFailedGrowthKeepsNoPodFromItsData(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ tool, script string }{
		"resize2fs fails":        {"resize2fs", "exit 1"},
		"resize2fs does nothing": {"resize2fs", "exit 0"},
		"resize2fs hangs":        {"resize2fs", "/bin/sleep 600"},
		"e2fsck finds errors":    {"e2fsck", "exit 4"},
		"e2fsck hangs":           {"e2fsck", "/bin/sleep 600"},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDriver(t, imagePool+"timeout: 10s").offline()
			d.Seed()
			d.OK("expandvolume", named("data"), "", "64Mi", "16Mi")
			dir := d.WithTool(c.tool, c.script).Mount("m", named("data"))
			require.Equal(t, "precious", d.Read(dir))
			require.Less(t, capacity(t, dir), int64(16*mebibyte))
			require.Contains(t, d.Doctor(), "fault growth fixable")
			d.Unmount(dir)
			require.Greater(t, capacity(t, d.Mount("m", named("data"))), int64(48*mebibyte))
			d.Unmount(dir)
		})
	}
}

func TestAnInlineVolumeThatCannotGrowIsMountedAtItsOldSize(t *testing.T) {
	d := newDriver(t, imagePool+"inline: {maxSize: 1Gi, maxTotal: 10Gi}")
	d.onDisk("128M", "mkfs.ext4")
	dir := d.Mount("m", fromPod("shop", "state", "size", "8Mi"))
	d.Write(dir, "precious")
	for size, cause := range map[string]string{"1Gi": "is needed, but", "2Gi": "inline.maxSize"} {
		d.Unmount(dir)
		require.Equal(t, "precious", d.Read(d.Mount("m", fromPod("shop", "state", "size", size))))
		said, _ := d.Command("doctor").Output()
		require.Regexp(t, "warning: growth: shop/state: .*"+cause, string(said))
	}
	d.Unmount(dir)
}

func TestAPodThatWaitsForAFailedGrowthIsToldOnceAndThenStarts(t *testing.T) {
	d := newDriver(t, imagePool)
	d.onDisk("256M", "mkfs.ext4")
	d.Seed()
	run(t, "fallocate", "-l", "150M", d.Root+"/neighbour")
	dir := d.Mount("pods/1/volumes/stowage~local/data", named("data"))
	expand := []string{"expandfs", named("data"), "", dir, "128Mi", "16Mi"}
	d.Fails("NoSpace", expand...)
	d.OK(expand...)
	require.Contains(t, d.Doctor(), "warning growth")

	d.WriteFile("pods/1/containers/app/log", "")
	d.Fails("NoSpace", expand...) // a running pod is not held up, so it hears the truth
	d.Unmount(dir)
	require.NoError(t, os.Remove(d.Root+"/neighbour"))
	require.Greater(t, capacity(t, d.Mount("m", named("data"))), int64(100*mebibyte))
	require.NotContains(t, d.Doctor(), "warning growth")
	d.Unmount(d.Path("m"))
}

func TestResize2fsCanBeKilledAtAnyWrite(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "strace")
	for name, layout := range map[string]func(driver) driver{"today's": func(d driver) driver { return d }, "released": driver.withReleasedLayout} {
		t.Run(name, func(t *testing.T) {
			d := newDriver(t, thinPool).offline()
			requireWhole := layout(d).crowd("32Mi")
			d.Text("snapshot", "create", "data", "before")
			for write := 1; ; write++ {
				d.OK("delete", named("data"))
				d.OK("provision", named("data", "fromSnapshot", "before", "size", "400Mi"))
				// On every other write the driver dies too, so that a later call has to do the mending.
				dying := d.WithTool("resize2fs", fmt.Sprintf(`/usr/bin/strace -o /dev/null -e trace=write -e inject=write:signal=KILL:when=%d $REAL "$@" && exit
					: >%s; [ %[1]d != $((%[1]d / 2 * 2)) ] || kill -9 $PPID; exit 1`, write, d.Path("killed")))
				_ = dying.Command("mount", d.Path("m"), named("data")).Run()
				d.Unmount(d.Path("m"))
				dir := d.Mount("m", named("data", "readOnly", fmt.Sprint(write%4 == 0)))
				requireWhole(dir)
				d.Unmount(dir)
				requireSound(t, d.image(), "ext4")
				if os.Remove(d.Path("killed")) != nil {
					require.Greater(t, write, 10)
					return
				}
			}
		})
	}
}

func TestMkfsMakesOnlyWhatAnOldKernelMounts(t *testing.T) {
	sandbox.Need(t, "mkfs.xfs")
	d := newDriver(t, imagePool)
	newer := d.With("MKE2FS_CONFIG=" + d.WriteFile("mke2fs.conf", "[defaults]\nbase_features = sparse_super,metadata_csum_seed\n[fs_types]\next4 = {\nfeatures = has_journal,extent,fast_commit,orphan_file,metadata_csum\n}\n"))
	newer.OK("provision", named("data", "size", "64Mi"))
	features := run(t, "dumpe2fs", "-h", d.image())
	require.Regexp(t, "features: .*meta_bg", features)
	require.NotRegexp(t, "fast_commit|orphan_file|metadata_csum_seed|resize_inode", features)
	d.OK("delete", named("data"))

	xfs := named("data", "size", "300Mi", "fsType", "xfs")
	unknown := d.WithTool("mkfs.xfs", `exec $REAL $(echo "$@" | /bin/sed s/bigtime=0/bigtime=1/)`)
	require.Contains(t, unknown.Fails("Unavailable", "provision", xfs), "older kernels")
	require.Contains(t, d.WithTool("mkfs.ext4", "exit 0").Fails("Internal", "provision", named("data", "size", "8Mi")), "has not made")
	require.NoError(t, os.RemoveAll(filepath.Join(d.Dir, "tools")))
	d.OK("provision", xfs)
	require.Contains(t, run(t, "xfs_info", d.image()), "bigtime=0 inobtcount=0")
}
