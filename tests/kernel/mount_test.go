package kernel

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/sandbox"
)

func TestRepeatedMountsMakeOne(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		dir, options := d.Path("m"), named("data", "size", "8Mi")
		for range 3 {
			d.OK("mount", dir, options)
		}
		d.Write(dir, "mine")
		d.Fails("Conflict", "mount", dir, named("other", "size", "8Mi"))
		require.Contains(t, d.Fails("Conflict", "mount", dir, named("data", "readOnly", "true")), "writable")
		require.Equal(t, "mine", d.Read(dir))
		d.Unmount(dir)

		require.Equal(t, map[string]int{"": 20}, d.AtOnce(slices.Repeat([][]string{{"mount", dir, options}}, 20)...))
		require.Equal(t, "mine", d.Read(dir))
		require.Equal(t, map[string]int{"": 20}, d.AtOnce(slices.Repeat([][]string{{"unmount", dir}}, 20)...))
		require.Equal(t, []string{"data"}, d.Names())
	})
}

func TestOfVolumesRacingForADirectoryOneWins(t *testing.T) {
	d := newDriver(t, dirPool)
	var calls [][]string
	for _, name := range []string{"a", "b", "c", "d", "e", "f"} {
		calls = append(calls, []string{"mount", d.Path("m"), named(name, "size", "8Mi")})
	}
	require.Equal(t, map[string]int{"": 1, "Conflict": 5}, d.AtOnce(calls...))
	require.Len(t, sandbox.Mounts(t, d.Dir), 1)
	require.Len(t, d.Volumes(), 1)
	d.Unmount(d.Path("m"))
}

func TestAnotherProgramsMountIsLeftAlone(t *testing.T) {
	d := newDriver(t, imagePool)
	dir := d.mountTmpfs(d.Path("theirs"), "")
	d.Write(dir, "theirs")
	d.Fails("Conflict", "mount", dir, named("data", "size", "8Mi"))
	d.Fails("Conflict", "unmount", dir)
	require.Equal(t, "theirs", d.Read(dir))
	require.Empty(t, d.Volumes())
}

func TestADirectoryMayBeSpelledInManyWays(t *testing.T) {
	d := newDriver(t, dirPool)
	require.NoError(t, os.Symlink(d.Dir, d.Path("link")))
	d.OK("mount", "link/with space/m/", named("data", "size", "8Mi"))
	require.Equal(t, d.Path("with space/m"), d.Describe("data").Mounts[0].Dir)
	d.OK("unmount", d.Dir+"//with space/./m")
}

func TestTheStricterAccessWinsForEachMount(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.OK("provision", named("pv.1", "size", "8Mi"))
		byKubelet := d.Mount("ro", fromPod("shop", "pv.1", "kubernetes.io/readwrite", "ro", "readOnly", "false"))
		writable := d.Mount("rw", fromPod("shop", "pv.1"))
		byOption := d.Mount("option", fromPod("shop", "pv.1", "readOnly", "true"))
		d.Write(writable, "shared")
		for _, dir := range []string{byKubelet, byOption} {
			require.Equal(t, "shared", d.Read(dir))
			require.ErrorIs(t, os.Remove(filepath.Join(dir, "file")), unix.EROFS)
		}
		d.Unmount(byKubelet, byOption)
		d.Write(writable, "still writable")
		d.Unmount(writable)
	})
}

func TestAVolumeInUseIsNotTakenAway(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.Seed()
		dir := d.Mount("m", named("data"))
		release := holdOpen(t, dir)
		d.Fails("InUse", "unmount", dir)
		require.Contains(t, d.Fails("InUse", "delete", named("data")), dir)
		release()

		// As a container does, which the records know nothing of.
		bound := d.Path("bound")
		require.NoError(t, os.Mkdir(bound, 0o755))
		require.NoError(t, unix.Mount(dir, bound, "", unix.MS_BIND, ""))
		d.Unmount(dir)
		d.Fails("InUse", "delete", named("data"))
		require.Equal(t, "precious", d.Read(bound))
		require.NoError(t, unix.Unmount(bound, 0))
		d.RequireSeed()
	})
}

func TestUnmountReleasesLeftovers(t *testing.T) {
	onBothBackends(t, func(_ *testing.T, d driver) {
		d.Seed()
		d.Unmount(d.Path("seed"), d.Path("never/existed"), d.Path("pool.yaml", "below"))

		dir := d.Mount("m", named("data"))
		require.NoError(d.T, unix.Unmount(dir, 0))
		require.NoError(d.T, os.Remove(dir))
		d.Unmount(dir, dir)
		d.RequireNoLeftovers()
		d.RequireSeed()
	})
}

func TestADirectoryIsFreeOnceItsMountHasVanished(t *testing.T) {
	d := newDriver(t, imagePool)
	dir := d.Mount("m", named("first", "size", "8Mi"))
	require.NoError(t, unix.Unmount(dir, 0))
	d.Unmount(d.Mount("m", named("second", "size", "8Mi")))
}

func TestAPodStopsThoughItsRecordsAreLost(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir := d.Mount("pods/1/volumes/stowage~local/data", named("data"))
	run(t, "rm", "-r", d.PoolPath("records"), d.PoolPath("targets"))
	d.Unmount(dir)
	d.RequireSeed()
}

func TestADamagedRecordIsReportedAndDoesNotStopUnmount(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	for content, cause := range map[string]string{`{"version": 1, "vol`: "damaged", `{"version": 2}`: "newer Stowage"} {
		dir := d.Mount("m", named("data"))
		records, _ := filepath.Glob(d.PoolPath("records/*/*"))
		require.Len(t, records, 1)
		require.NoError(t, os.WriteFile(records[0], []byte(content), 0))
		require.Contains(t, d.Fails("InUse", "delete", named("data")), cause)
		d.Unmount(dir)
		d.RequireNoLeftovers()
	}
	d.RequireSeed()
}

func TestGCSparesAMountInAnotherNamespace(t *testing.T) {
	d := newLoneDriver(t, dirPool) // its copy of the mount table would hold other tests' volumes
	kubelet := d.Under("unshare", "-m", "/bin/sh", "-c", `"$@" && : >mounted && read -r _`, "sh").Command("mount", d.Path("m"), named("data", "size", "8Mi"))
	stdin, err := kubelet.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, kubelet.Start())
	awaitFile(t, d.Path("mounted"))

	require.Empty(t, sandbox.Mounts(t, d.Dir))
	require.Equal(t, "nothing was released\n", d.Text("gc"))
	d.Fails("InUse", "delete", named("data"))

	require.NoError(t, stdin.Close())
	require.ErrorAs(t, kubelet.Wait(), new(*exec.ExitError))
	require.Contains(t, d.Text("gc"), "leftovers of data-")
}

func TestLinksPlantedInThePoolAreNotFollowed(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.Seed()
		key := d.Describe("data").Key
		outside := filepath.Dir(d.WriteFile("outside/file", "not the pool's"))
		content, _ := filepath.Glob(d.PoolPath("volumes", key, "[di]*"))
		for _, planted := range []string{
			content[0], d.PoolPath("volumes", key, "volume.json"), d.PoolPath("volumes", key), d.PoolPath("volumes"),
			d.PoolPath("records", key), d.PoolPath("records"), d.PoolPath("staging", key), d.PoolPath("staging"), d.PoolPath("targets"),
		} {
			_ = os.Rename(planted, d.Path("aside"))
			require.NoError(t, os.Symlink(outside, planted))
			require.Contains(t, d.Fails("Invalid", "mount", d.Path("m"), named("data")), planted)
			_ = os.Remove(planted)
			_ = os.Rename(d.Path("aside"), planted)
		}
		d.Text("gc")
		dir := d.Mount("m", named("data"))
		require.NoError(t, os.Symlink(outside, filepath.Join(dir, "link")))
		d.Unmount(dir)
		d.OK("delete", named("data"))
		require.Equal(t, "file\nnot the pool's", run(t, "sh", "-c", `ls -A "$0"; cat "$0/file"`, outside))
	})
}

func TestDeleteDoesNotCrossAMount(t *testing.T) {
	d := newDriver(t, dirPool)
	d.Seed()
	inside := d.mountTmpfs(d.PoolPath("volumes", d.Describe("data").Key, "data/disk"), "")
	d.Write(inside, "another disk's")
	d.Fails("InUse", "delete", named("data"))
	require.Equal(t, "another disk's", d.Read(inside))
	t.Cleanup(func() { d.RequireSeed() })
}
