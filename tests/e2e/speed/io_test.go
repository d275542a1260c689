//go:build e2e

package speed

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// fio returns the operations per second of a job on one file in dir.
func fio(b *testing.B, dir, job string) float64 {
	type direction struct{ IOPS float64 }
	var result struct {
		Jobs []struct{ Read, Write direction }
	}
	output := harness.Run(b, append([]string{"fio", "--name=job", "--output-format=json", "--filename=" + dir + "/file", "--size=1G"}, strings.Fields(job)...)...)
	require.NoError(b, json.Unmarshal([]byte(output), &result))
	return result.Jobs[0].Read.IOPS + result.Jobs[0].Write.IOPS
}

// bareLoop is ext4 on a loop device with no Stowage, which shows how much of the cost is the kernel's.
func bareLoop(b *testing.B) string {
	dir := sandbox.Dir(b)
	harness.Run(b, "env", "-C", dir, "sh", "-ec", `fallocate -l 2G image; mkfs.ext4 -q -E nodiscard,assume_storage_prezeroed=1 image; mkdir m
		device=$(losetup --find --show --direct-io=on image); mount $device m; losetup --detach $device`)
	b.Cleanup(func() { harness.Run(b, "umount", dir+"/m") })
	return dir + "/m"
}

func BenchmarkImageIOAgainstTheHostsFilesystem(b *testing.B) {
	sandbox.Need(b, "fio")
	d := stowage(b, "stowage-lite", "image")
	inVolume, onHost := d.Mount("m", volume("data", 2<<30)), sandbox.Dir(b)
	defer d.Unmount(inVolume)
	onLoop := bareLoop(b)
	for _, c := range []struct{ name, job string }{
		{"sequential-write", "--rw=write --bs=1M --end_fsync=1"},
		{"random-read", "--rw=randread --bs=4k --direct=1 --ioengine=libaio --iodepth=16 --runtime=3"},
		{"fsync", "--rw=randwrite --bs=4k --fsync=1 --runtime=3"},
	} {
		var ours, hosts, loops []float64
		for range 5 {
			ours, hosts, loops = append(ours, fio(b, inVolume, c.job)), append(hosts, fio(b, onHost, c.job)), append(loops, fio(b, onLoop, c.job))
		}
		b.Logf("%s: %.0f and %.0f a second", c.name, median(ours), median(hosts))
		b.ReportMetric(median(ours)/median(hosts), c.name)
		b.ReportMetric(median(loops)/median(hosts), c.name+"-bare-loop")
	}
}
