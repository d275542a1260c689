package kernel

import (
	"debug/elf"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

func TestPeopleSeeSizeUseOwnerAndMounts(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		require.Equal(t, "[]\n", d.Text("ls", "-ojson"))
		dir := d.Mount("m", fromPod("shop", "cache", "size", "16Mi"))
		run(t, "dd", "if=/dev/zero", "of="+dir+"/big", "bs=1M", "count=4", "conv=fsync")
		readOnly := d.Mount("ro", fromPod("shop", "cache", "size", "16Mi", "readOnly", "yes"))
		require.Regexp(t, `NAME +SIZE +USED .*\nshop/cache +16Mi +4Mi .* shop .*/m, .*/ro \(read-only\)\n$`, d.Text("ls"))
		require.Regexp(t, `(?s)Size: +16Mi.*Used: +4Mi.*Owner: +shop.*Mounted at: +`+dir, d.Text("describe", "shop/cache"))
		require.Contains(t, d.Text("describe", "shop/cache", "--output=json"), `"size": 16777216`)
		require.Regexp(t, `\nlocal +(image|dir) +\d`, d.Text("df", "--pool", d.Path("pool.yaml")))

		d.Fails("InUse", "rm", "shop/cache", "-o", "json")
		d.Fails("Invalid", "grant", "shop/cache", "bank", "-o", "json")
		d.Unmount(dir, readOnly)
		d.Text("rm", "shop/cache")
		for _, args := range [][]string{{"rm", "shop/cache"}, {"describe", "help"}, {"grant", "gone", "shop"}} {
			d.Fails("NotFound", append(args, "-o", "json")...)
		}
		for _, args := range [][]string{{"rm"}, {"rm", "../x"}, {"rm", "a", "b"}, {"grant", "a", "Shop"}} {
			d.Fails("Invalid", append(args, "-o", "json")...)
		}
		output, err := d.Command("rm", "gone").Output()
		require.Error(t, err)
		require.Empty(t, output, "errors for people go to standard error")
	})
}

func TestOneDamagedVolumeDoesNotHideTheRest(t *testing.T) {
	d := newDriver(t, dirPool)
	d.Seed()
	d.OK("provision", named("damaged", "size", "1Mi"))
	run(t, "truncate", "-s", "9", d.PoolPath("volumes", d.Describe("damaged").Key, "volume.json"))
	output, err := d.Command("ls").CombinedOutput()
	require.Error(t, err)
	require.Regexp(t, `(?s)\ndata +16Mi.*volume.json is damaged`, string(output))
	require.Contains(t, d.Fails("Internal", "provision", named("damaged", "size", "1Mi")), "untouched")
}

func TestHelpShowsHowToWorkEveryVerb(t *testing.T) {
	d := newDriver(t, "")
	help := d.Text("--help")
	for verb, args := range map[string]string{
		"provision": "JSON", "delete": "JSON", "mount": "DIR JSON", "unmount": "DIR", "attach": "JSON NODE", "waitforattach": "DEV JSON",
		"isattached": "JSON NODE", "detach": "NAME NODE", "mountdevice": "DIR DEV JSON", "unmountdevice": "DIR",
		"expandfs": "JSON DEV DIR NEW OLD", "expandvolume": "JSON DIR NEW OLD",
	} {
		require.Regexp(t, `\n +`+verb+` +`+args+`: `, help)
		require.Contains(t, d.Text(verb, "--help"), verb+" "+args)
	}
	for _, command := range []string{"install", "uninstall", "ls", "describe", "rm", "grant", "takeover", "gc", "df", "backends", "version"} {
		require.Contains(t, d.Text(command, "--help"), "--output")
	}
	require.Regexp(t, `(?s)image: .*keepFree +pool +10%.*dir: .*mode`, d.Text("backends"))
	require.Contains(t, d.Text("version"), "image, dir")
}

func TestTheDriverIsStaticAndHasNoClientOrFaultHooks(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"stowage", "stowage-lite"} {
		program, err := elf.Open(harness.Program(name))
		require.NoError(t, err)
		require.Nil(t, program.Section(".interp"))
		require.NoError(t, program.Close())
		for _, absent := range []string{"k8s.io/client-go/", "STOWAGE_FAULT"} {
			require.Equal(t, "0\n", run(t, "sh", "-c", `grep -ac "$0" "$1" || true`, absent, harness.Program(name)), absent)
		}
	}
}
