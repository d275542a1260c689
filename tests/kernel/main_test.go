// Package kernel tests the built driver against the real kernel.
package kernel

import (
	"crypto/sha256"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const (
	mebibyte = 1 << 20

	// The margin is off, so that these tests pass on a disk that is nearly full.
	imagePool = "backend: image\nsettings: {keepFree: 0}\n"
	dirPool   = "backend: dir\ninline: {}\n"
)

var (
	named   = harness.Named
	fromPod = harness.FromPod
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../..", "test-programs")})
}

type driver struct{ harness.Driver }

func newDriver(t *testing.T, poolText string) driver {
	t.Parallel()
	return newLoneDriver(t, poolText)
}

// newLoneDriver is for a test that changes what other tests would see.
func newLoneDriver(t *testing.T, poolText string) driver {
	return driver{harness.NewDriver(t, poolText)}
}

func onBothBackends(t *testing.T, test func(*testing.T, driver)) {
	t.Parallel()
	for name, poolText := range map[string]string{"image": imagePool, "dir": dirPool} {
		t.Run(name, func(t *testing.T) { test(t, newDriver(t, poolText)) })
	}
}

// image is the file of the volume "data".
func (d driver) image() string {
	return d.PoolPath("volumes", d.Describe("data").Key, "image")
}

// mountTmpfs lasts until the test ends.
func (d driver) mountTmpfs(dir, options string) string {
	d.T.Helper()
	require.NoError(d.T, os.MkdirAll(dir, 0o755))
	require.NoError(d.T, unix.Mount("tmpfs", dir, "tmpfs", 0, options))
	d.T.Cleanup(func() { require.NoError(d.T, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// onDisk moves the pool to a real filesystem of its own.
func (d driver) onDisk(size, mkfs string) {
	run(d.T, "sh", "-ec", `truncate -s "$2" "$0"; $3 -q "$0"; mkdir "$1"; mount -o loop "$0" "$1"`, d.Path("disk"), d.Root, size, mkfs)
	d.T.Cleanup(func() {
		if !d.T.Failed() {
			d.RequireNoLeftovers()
		}
		require.NoError(d.T, unix.Unmount(d.Root, unix.MNT_DETACH))
	})
}

func capacity(t testing.TB, dir string) int64 {
	t.Helper()
	var stat unix.Statfs_t
	require.NoError(t, unix.Statfs(dir, &stat))
	return int64(stat.Blocks) * stat.Frsize
}

func allocated(t testing.TB, file string) int64 {
	t.Helper()
	var stat unix.Stat_t
	require.NoError(t, unix.Stat(file, &stat))
	return stat.Blocks * 512
}

func digest(t testing.TB, file string) []byte {
	t.Helper()
	f, err := os.Open(file)
	require.NoError(t, err)
	defer f.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, f)
	require.NoError(t, err)
	return sum.Sum(nil)
}

func run(t testing.TB, argv ...string) string {
	t.Helper()
	output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput()
	require.NoError(t, err, "%q: %s", argv, output)
	return string(output)
}

func awaitFile(t testing.TB, path string) {
	t.Helper()
	require.Eventually(t, func() bool { _, err := os.Stat(path); return err == nil }, time.Minute, 5*time.Millisecond, path)
}

// holdOpen keeps dir busy until the returned function is called. A child holds
// it: a descriptor of ours could linger in another test's fork.
func holdOpen(t testing.TB, dir string) (release func()) {
	t.Helper()
	holder := exec.Command("sleep", "600")
	holder.Dir = dir
	require.NoError(t, holder.Start())
	return func() {
		require.NoError(t, holder.Process.Kill())
		_ = holder.Wait()
	}
}
