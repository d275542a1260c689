package kernel

import (
	"encoding/json"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/sandbox"
)

type space struct {
	Free, Largest int64
	Problem       string
}

func (d driver) space() (s space) {
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("df", "-o=json")), &s))
	return s
}

func TestOnlyOnePodMountsAVolumeWhoseClaimSaysSo(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.OK("provision", named("db.local", "size", "8Mi", "kubernetes.io/claim", "shop/db", "kubernetes.io/claim.singlePod", "true"))
		options := fromPod("shop", "db.local")
		first := d.Mount("pods/1/volumes/stowage~local/db.local", options)
		d.OK("mount", first, options)
		second := d.Path("pods/2/volumes/stowage~local/db.local")
		require.Contains(t, d.Fails("InUse", "mount", second, options), "claim shop/db is ReadWriteOncePod")
		d.Unmount(d.Mount("by-root", named("db.local")))

		d.Text("bind", "db.local", "bank/ledger")
		require.Equal(t, "bank/ledger", d.Describe("db.local").Claim)
		d.OK("mount", second, options)
		d.Unmount(first, second)
		d.Fails("Invalid", "bind", "-o=json", "db.local", "ledger")
	})
}

func TestAVolumeThatHasRunOutOfInodesIsReported(t *testing.T) {
	d := newDriver(t, imagePool)
	dir := d.Mount("m", named("data", "size", "64Mi"))
	require.NotContains(t, d.Doctor(), "warning inodes")
	for n := 0; os.WriteFile(dir+"/"+strconv.Itoa(n), nil, 0o600) == nil; n++ {
		require.Less(t, n, 4096)
	}
	for _, then := range []func(){func() { d.Unmount(dir) }, func() {}} {
		require.Contains(t, d.Doctor(), "warning inodes")
		require.Contains(t, d.Text("ls"), "4096/4096")
		require.Regexp(t, "Inodes: +4096/4096", d.Text("describe", "data"))
		then()
	}
}

func TestAClassChoosesHowManyInodesAVolumeHas(t *testing.T) {
	d := newDriver(t, imagePool)
	for ratio, want := range map[string]string{"1Ki": "/65536", "4096": "/16384", "1Mi": "/64"} {
		d.OK("provision", named(ratio, "size", "64Mi", "bytesPerInode", ratio))
		require.Contains(t, d.Text("describe", ratio), want+"\n")
		d.OK("expandfs", named(ratio), "", "", "1Gi", "64Mi")
		run(t, "e2fsck", "-fn", d.PoolPath("volumes", d.Describe(ratio).Key, "image"))
	}
	require.Contains(t, d.Fails("Invalid", "provision", named("x", "size", "300Mi", "fsType", "xfs", "bytesPerInode", "4Ki")), "remove bytesPerInode")
}

func TestASmallXFSIsRoundedUpWithinThePoolsLimits(t *testing.T) {
	sandbox.Need(t, "mkfs.xfs")
	d := newDriver(t, imagePool+"inline: {maxSize: 200Mi}\n")
	d.OK("provision", named("data", "size", "100Mi", "fsType", "xfs"))
	require.EqualValues(t, 300<<20, d.Describe("data").Size)
	require.Contains(t, d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "scratch", "size", "100Mi", "fsType", "xfs")), "300Mi is more than the 200Mi")
}

func TestDfSaysWhatProvisionAccepts(t *testing.T) {
	t.Parallel()
	for pool, overcommits := range map[string]bool{
		imagePool: false, dirPool: false,
		"backend: image\nsettings: {keepFree: 0, thin: true}\n": true, "backend: dir\nsettings: {overcommit: true}\n": true,
	} {
		d := newLoneDriver(t, pool)
		d.mountTmpfs(d.Root, "size=64m")
		s := d.space()
		require.Equal(t, overcommits, s.Largest > 1<<30, pool)
		d.OK("provision", named("data", "requestBytes", strconv.FormatInt(s.Largest>>20<<20, 10)))
	}
}

func TestAReadOnlyDiskHasNothingFreeEvenIfThePoolIsEmpty(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.mountTmpfs(d.Root, "size=64m,ro")
		s := d.space()
		require.Zero(t, s.Free+s.Largest)
		require.Contains(t, s.Problem, "read-only")
		require.Contains(t, d.Doctor(), "fault disk")
	})
}

func TestANodeThatTakesNoNewVolumesServesItsOldOnes(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	install := func(flags ...string) {
		d.Text(append([]string{"install", "--plugin-dir", d.Path("plugins")}, flags...)...)
	}
	install("--node", "node1", "--no-new-volumes")
	install()
	installed := d
	installed.Argv, installed.Env = []string{d.Path("plugins/stowage~local/local")}, nil
	installed.RequireSeed()
	installed.Text("snapshot", "create", "data", "monday")
	for _, options := range []string{named("new", "size", "8Mi"), named("new", "fromVolume", "data")} {
		require.Contains(t, installed.Fails("NoSpace", "provision", options), "node node1 lacks the labels")
	}
	require.Contains(t, installed.Fails("NotFound", "mount", d.Path("m"), named("new")), "`kubectl stowage exec --node node1 --pool local -- ls`")
	install("--no-new-volumes=false")
	installed.OK("provision", named("new", "size", "8Mi"))
	d.Text("uninstall", "--plugin-dir", d.Path("plugins"))
	require.NoDirExists(t, d.Path("plugins/stowage~local"))
}
