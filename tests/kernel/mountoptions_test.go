package kernel

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

// optionsAt returns those of the mount and of its filesystem.
func optionsAt(t *testing.T, dir string) []string {
	return strings.Split(harness.Run(t, "findmnt", "--noheadings", "--output=OPTIONS", "--mountpoint", dir), ",")
}

func TestEachMountHasItsOwnFlags(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		d.Seed()
		staged := d.Path("staged")
		d.OK("mountdevice", staged, "", named("data", "mountOptions", "noatime"))
		require.Contains(t, optionsAt(t, staged), "noatime")
		plain := d.Mount("plain", named("data"))
		for options, want := range map[string]struct{ has, lacks []string }{
			"defaults,_netdev,nosuid,nodev,": {[]string{"rw", "relatime"}, []string{"noatime", "noexec"}},
			"noatime, nodiratime, noexec":    {[]string{"noatime", "nodiratime", "noexec"}, []string{"relatime"}},
			"noatime,strictatime,ro":         {[]string{"ro"}, []string{"noatime", "relatime"}},
			"ro,noexec,rw,exec":              {[]string{"rw"}, []string{"noexec"}},
		} {
			for range 2 {
				d.Mount("m", named("data", "mountOptions", options))
			}
			got := optionsAt(t, d.Path("m"))
			require.Subset(t, got, append(want.has, "nosuid", "nodev"), options)
			for _, flag := range want.lacks {
				require.NotContains(t, got, flag, options)
			}
			d.Unmount(d.Path("m"))
		}
		require.Contains(t, optionsAt(t, d.Mount("m", named("data", "readOnly", "true", "mountOptions", "rw"))), "ro")
		d.Fails("Conflict", "mount", plain, named("data", "mountOptions", "noexec"))
		d.Unmount(d.Path("m"), plain, staged)
	})
}

func TestMountOptionsOutsideTheListChangeNothing(t *testing.T) {
	onBothBackends(t, func(t *testing.T, d driver) {
		for _, options := range []string{"suid", "dev", "noatime,bind", "remount", "nobarrier", "data=writeback", "norecovery", "journal_path=/dev/null", "noatime nodiratime", "NOATIME"} {
			for _, verb := range [][]string{{"provision"}, {"mount", d.Path("m")}} {
				require.Contains(t, d.Fails("Invalid", append(verb, named("data", "size", "16Mi", "mountOptions", options))...), "use any of defaults, ro,")
			}
		}
		d.Fails("Denied", "mount", d.Path("m"), fromPod("shop", "scratch", "size", "16Mi", "mountOptions", "noatime"))
		require.Empty(t, d.Names())
	})
}

func TestOptionsOfAWholeFilesystem(t *testing.T) {
	d := newDriver(t, imagePool)
	require.Contains(t, newLoneDriver(t, dirPool).Fails("Invalid", "provision", named("data", "size", "16Mi", "mountOptions", "sync")), "for a whole filesystem")
	for fsType, own := range map[string]string{"ext4": "errors=remount-ro", "xfs": "nouuid"} {
		all := named(fsType, "size", "16Mi", "fsType", fsType, "mountOptions", "sync,dirsync,lazytime,nouuid,errors=remount-ro")
		first, second := d.Mount("first", all), d.Mount("second", all)
		require.Subset(t, optionsAt(t, second), []string{"sync", "dirsync", "lazytime", own})
		d.Unmount(first, second)

		require.NotContains(t, optionsAt(t, d.Mount("first", named(fsType))), "sync")
		require.Contains(t, d.Fails("Conflict", "mount", second, all), "without sync")
		d.Unmount(first)
	}
}

func TestDiscardFreesSpaceOnlyInAThinPool(t *testing.T) {
	for pool, isThin := range map[string]bool{imagePool: false, "backend: image\nsettings: {keepFree: 0, thin: true}\n": true} {
		d := newLoneDriver(t, pool)
		dir := d.Mount("m", named("data", "size", "32Mi", "mountOptions", "discard"))
		run(t, "dd", "if=/dev/urandom", "of="+dir+"/file", "bs=1M", "count=16", "conv=fsync")
		run(t, "sh", "-ec", `rm "$0/file"; sync -f "$0"`, dir)
		if isThin {
			require.Contains(t, optionsAt(t, dir), "discard")
		}
		require.Equal(t, isThin, exec.Command("fstrim", dir).Run() == nil)
		require.Equal(t, isThin, allocated(t, d.image()) < 32*mebibyte)
		d.Unmount(dir)
	}
}
