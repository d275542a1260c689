//go:build e2e

package lvm

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// benchScript gives each contender a third of one disk. The partition gets a copy of the logical volume's
// new filesystem, and its mount options. Neither clears inode tables in the background while fio runs.
const benchScript = `mount -t tmpfs tmpfs /etc/lvm; export DM_DISABLE_UDEV=1; echo 0 >/proc/sys/kernel/randomize_va_space
	for n in 1 2 3; do addpart /dev/vda $n $((2048 + (n - 1) * 786432)) 786432; done
	vgcreate -qq vg /dev/vda2; mkdir partition disk
	mkfs.ext4 -q -T default -b 4096 -E nodiscard,lazy_itable_init=0 /dev/vda3; mount /dev/vda3 disk
	printf 'name: lvm\nbackend: lvm\nsettings: {volumeGroup: vg}\n' >lvm.yaml
	printf 'name: image\nbackend: image\nroot: /run/bench/disk\n' >image.yaml
	volume='{"name": "data", "size": "256Mi"}'
	stowage-lite --pool lvm.yaml provision "$volume"
	dd if=/dev/dm-0 of=/dev/vda1 bs=4M iflag=direct oflag=direct
	for pool in lvm image; do stowage-lite --pool $pool.yaml mount $pool "$volume"; done
	mount -o remount,noinit_itable lvm; mount -o "$(findmnt -no OPTIONS /run/bench/lvm)" /dev/vda1 partition
	for place in partition lvm image; do dd if=/dev/zero of=$place/file bs=4M count=32 oflag=direct conv=fsync; done
	fio --eta=never --output-format=terse --output=results %s
	# A job's name, and its rates of reading and of writing.
	cut -d';' -f3,7,48 results | sed 's/^/result;/'`

// BenchmarkThickVolumeAgainstAPartition has many short rounds, so that whatever else slows the
// machine meets all three contenders alike. Their order turns from one round to the next.
func BenchmarkThickVolumeAgainstAPartition(b *testing.B) {
	sandbox.Need(b, "fio", "lvm")
	rounds := 61
	if testing.Short() {
		rounds = 3
	}
	places := []string{"partition", "lvm", "image"}
	jobs := map[string]string{
		"sequential-write": "rw=write\nbs=1M\nio_size=32M\nend_fsync=1",
		"random-read":      "rw=randread\nbs=4k\ndirect=1\nioengine=libaio\niodepth=16\nruntime=400ms",
		"fsync":            "rw=randwrite\nbs=4k\nfsync=1\nruntime=400ms",
	}
	var jobFile strings.Builder
	jobFile.WriteString("[global]\nthread\nstonewall\nsize=128M\nallow_file_create=0\ngtod_reduce=1\ndisk_util=0\n")
	for job, settings := range jobs {
		for round := range rounds {
			for i := range places {
				place := places[(round+i)%len(places)]
				fmt.Fprintf(&jobFile, "[%s/%s]\nfilename=/run/bench/%[2]s/file\n%s\n", job, place, settings)
			}
		}
	}
	dir := sandbox.Dir(b)
	disk, jobPath := filepath.Join(dir, "disk"), filepath.Join(dir, "jobs")
	require.NoError(b, os.WriteFile(jobPath, []byte(jobFile.String()), 0o644))
	harness.Run(b, "fallocate", "--length", "1200M", disk)
	// The host's cache is bypassed, and a flush in the guest is an fsync on the host.
	console := guest.Run(b, "mkdir bench; cd bench\n"+fmt.Sprintf(benchScript, jobPath), []string{"virtio_blk", "dm_mod"}, "-drive", "if=virtio,format=raw,cache=none,file="+disk)

	rates := map[string][]int{}
	for line := range strings.Lines(console) {
		if fields := strings.Split(strings.TrimSpace(line), ";"); len(fields) == 4 && fields[0] == "result" {
			read, _ := strconv.Atoi(fields[2])
			written, _ := strconv.Atoi(fields[3])
			rates[fields[1]] = append(rates[fields[1]], read+written)
		}
	}
	for job := range jobs {
		for _, place := range places {
			require.Len(b, rates[job+"/"+place], rounds, console)
			require.Positive(b, slices.Min(rates[job+"/"+place]), console)
		}
		// The machine's speed drifts by more than the contenders differ, so each is compared with the partition in its own round.
		for _, place := range places[1:] {
			ratios := make([]float64, rounds)
			for round, rate := range rates[job+"/"+place] {
				ratios[round] = float64(rate) / float64(rates[job+"/partition"][round])
			}
			slices.Sort(ratios)
			b.Logf("%s on %s: %.3f, with the middle half of the rounds from %.2f to %.2f", job, place, ratios[rounds/2], ratios[rounds/4], ratios[3*rounds/4])
			b.ReportMetric(ratios[rounds/2], job+"-"+place)
		}
	}
}
