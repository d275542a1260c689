// Package kernel tests the built driver against the real kernel.
package kernel

import (
	"crypto/sha256"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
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
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("test-programs")})
}

// driver adds what these tests do to a volume's files.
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

// mount returns the directory.
func (d driver) mount(dir, options string) string {
	d.T.Helper()
	d.OK("mount", d.Path(dir), options)
	return d.Path(dir)
}

func (d driver) unmount(dirs ...string) {
	d.T.Helper()
	for _, dir := range dirs {
		d.OK("unmount", dir)
	}
}

// seed makes the volume "data", with a file that requireSeed looks for.
func (d driver) seed(more ...string) {
	d.T.Helper()
	dir := d.mount("seed", named("data", append([]string{"size", "16Mi"}, more...)...))
	d.write(dir, "precious")
	d.unmount(dir)
}

func (d driver) requireSeed() {
	d.T.Helper()
	dir := d.mount("seed", named("data"))
	require.Equal(d.T, "precious", d.read(dir))
	d.unmount(dir)
}

func (d driver) write(dir, text string) {
	d.T.Helper()
	require.NoError(d.T, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o644))
}

// read is empty if write was never called.
func (d driver) read(dir string) string {
	d.T.Helper()
	require.Len(d.T, sandbox.Mounts(d.T, dir), 1)
	text, err := os.ReadFile(filepath.Join(dir, "file"))
	if !os.IsNotExist(err) {
		require.NoError(d.T, err)
	}
	return string(text)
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

// killAt runs a call that dies by SIGKILL at a step.
func (d driver) killAt(step string, args ...string) {
	d.T.Helper()
	cmd := d.WithFault("kill:" + step).Command(args...)
	output, _ := cmd.CombinedOutput()
	status, _ := cmd.ProcessState.Sys().(syscall.WaitStatus)
	require.Equal(d.T, unix.SIGKILL, status.Signal(), "%q never reached %s: %s", args, step, output)
}

// atOnce starts the calls together, and counts their codes. Success counts as "".
func (d driver) atOnce(calls ...[]string) map[string]int {
	codes := map[string]int{}
	var mutex sync.Mutex
	var running sync.WaitGroup
	for _, args := range calls {
		running.Go(func() {
			reply := d.Call(args...)
			mutex.Lock()
			defer mutex.Unlock()
			codes[reply.Code]++
		})
	}
	running.Wait()
	return codes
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
