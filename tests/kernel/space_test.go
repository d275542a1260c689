package kernel

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/sandbox"
)

// fillDisk takes the pool's disk to its last block or, with inodes, to its last inode.
func (d driver) fillDisk(inodes bool) {
	const blocks = `for size in 1M 4k 1k; do for n in 1 2; do dd if=/dev/zero of=$(mktemp -u -p .) bs=$size; sync -f .; done; done; while mktemp -d -p .; do :; done`
	script := map[bool]string{false: blocks, true: `seq -f "$$-%g" 2000 | xargs touch`}[inodes]
	run(d.T, "sh", "-c", `mkdir -p "$0"; cd "$0"; { `+script+`; } >/dev/null 2>&1; ! mkdir one-more 2>/dev/null`, d.Root+"/neighbour")
}

func TestAVolumeWorksOnAFullDisk(t *testing.T) {
	t.Parallel()
	sandbox.Need(t, "mkfs.xfs")
	for name, c := range map[string]struct {
		pool, size, mkfs string
		inodes           bool
	}{
		"image on ext4": {imagePool, "200M", "mkfs.ext4 -b 4096 -m 0", false},
		"image on xfs":  {imagePool, "320M", "mkfs.xfs", false},
		"dir on ext4":   {dirPool, "200M", "mkfs.ext4 -b 4096 -m 0", false},
		"no inodes":     {imagePool, "200M", "mkfs.ext4 -N 1024", true},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDriver(t, c.pool)
			d.onDisk(c.size, c.mkfs)
			d.Seed()
			d.OK("provision", named("unused", "size", "8Mi"))
			for range 3 {
				d.fillDisk(c.inodes)
				first := d.Mount("1", named("data"))
				d.fillDisk(c.inodes)
				second := d.Mount("2", fromPod("shop", "unused"))
				require.Equal(t, "precious", d.Read(first))
				d.fillDisk(c.inodes)
				d.Unmount(first, second)
			}
			d.fillDisk(c.inodes)
			if !c.inodes {
				d.Fails("NoSpace", "provision", named("new", "size", "2Mi"))
				require.Contains(t, d.Doctor(), "fault space")
			}
			d.fillDisk(c.inodes)
			d.OK("delete", named("data"))
			require.Equal(t, []string{"unused"}, d.Names())
		})
	}
}

func (d driver) free() int64 {
	var pool struct{ Free int64 }
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("df", "-ojson")), &pool))
	return pool.Free
}

func TestEveryWayToTakeSpaceHonoursKeepFree(t *testing.T) {
	sandbox.Need(t, "mkfs.xfs")
	d := newDriver(t, "backend: image\nsettings: {thin: true, keepFree: 100Mi}")
	d.onDisk("256M", "mkfs.ext4 -m 0")
	dir := d.Mount("m", named("data", "size", "1Gi"))
	run(t, "dd", "if=/dev/urandom", "of="+dir+"/big", "bs=1M", "count=80", "conv=fsync")
	d.Unmount(dir)
	before := d.free()
	require.Positive(t, before)
	d.Fails("NoSpace", "snapshot", "create", "data", "monday", "-ojson")
	d.Fails("NoSpace", "provision", named("clone", "fromVolume", "data"))
	d.Fails("NoSpace", "provision", named("xfs", "size", "1Gi", "fsType", "xfs")) // for its log
	d.Fails("NoSpace", "expandvolume", named("data"), "", "10Ti", "1Gi")

	// In a pool that is no longer thin, a mount reserves the holes only if they fit.
	thick := driver{d.With("STOWAGE_POOL=" + d.WriteFile("thick.yaml", "name: local\nbackend: image\nsettings: {keepFree: 100Mi}"))}
	thick.Unmount(thick.Mount("m", named("data")))
	require.InDelta(t, before, d.free(), 2*mebibyte)

	plain := d.With("STOWAGE_POOL=" + d.WriteFile("dir.yaml", "name: dirs\nbackend: dir\nsettings: {keepFree: 100Mi}"))
	require.Contains(t, plain.Fails("NoSpace", "provision", named("data", "size", "100Mi")), "keepFree")
}

func TestAllThatDfOffersCanBeHad(t *testing.T) {
	d := newDriver(t, "backend: image")
	d.onDisk("256M", "mkfs.ext4")
	d.OK("provision", named("data", "size", fmt.Sprint(d.free()/mebibyte-1, "Mi")))
}

func TestADamagedVolumeStopsNoOther(t *testing.T) {
	d := newPatient(t, imagePool+"inline: {maxTotal: 64Mi}")
	require.NoError(t, os.Truncate(d.entryFile(), 0))
	d.Unmount(d.Mount("m", fromPod("shop", "state", "size", "8Mi")))
	d.Fails("NoSpace", "mount", d.Path("m"), fromPod("shop", "more", "size", "60Mi"))
	require.Equal(t, []string{"fault storage"}, d.Doctor())
	d.Text("gc")
}

// Before Linux 5.19 no setting keeps fstrim from punching such holes.
func TestGCReservesAgainWhatAMountedVolumeHasLost(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir, image := d.Mount("m", named("data")), d.image()
	run(t, "fallocate", "--punch-hole", "-o", "12M", "-l", "2M", image)
	require.Less(t, allocated(t, image), int64(16*mebibyte))
	d.Text("gc")
	require.GreaterOrEqual(t, allocated(t, image), int64(16*mebibyte))
	d.Unmount(dir)
	d.RequireSeed()
}
