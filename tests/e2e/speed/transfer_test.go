//go:build e2e

package speed

import (
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/copies"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/trees"
	"stowage/tests/sandbox"
)

// The files have one more beside them, which gives the most checksums of blocks that there can be.
func BenchmarkMemoryOfACopyOfAMillionFiles(b *testing.B) {
	sandbox.Need(b, "/usr/bin/time")
	const count = 1_000_000
	d := stowage(b, "stowage", "image")
	dir := d.Mount("m", harness.Named("data", "size", "4Gi", "fsType", "xfs"))
	harness.Run(b, "dd", "if=/dev/zero", "of="+dir+"/large", "bs=1M", "count=2048")
	writeFiles(b, dir, count, 0)
	measured := func(role string) harness.Driver { return d.Under("/usr/bin/time", "-f%M", "-o", d.Path(role)) }
	c := copies.Piped(b, measured("send").Command("send"), measured("receive").Command("receive"),
		copies.Job{Volume: "data"}, copies.Job{Options: map[string]string{"name": "new", "size": "4Gi", "fsType": "xfs"}}, nil)
	c.AwaitFirstPass()
	for n := 0; n < count; n += 100 {
		require.NoError(b, os.WriteFile(trees.UniformFile(dir, n), []byte("changed"), 0o644))
	}
	d.Unmount(dir)
	c.Complete()
	for _, role := range []string{"send", "receive"} {
		kibibytes, err := strconv.Atoi(harness.Run(b, "cat", d.Path(role)))
		require.NoError(b, err)
		b.ReportMetric(float64(kibibytes)*1024/1e6, role+"-MB")
	}
}
