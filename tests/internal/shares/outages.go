package shares

import (
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// outage begins one, and returns what ends it. The end of the test does too, or every later test would hang.
func outage(t *testing.T, begin, end func(testing.TB)) func() {
	begin(t)
	once := sync.OnceFunc(func() { end(t) })
	t.Cleanup(once)
	return once
}

// requireNoAnswer requires a call to end, and not to take the storage for an empty one.
func requireNoAnswer(d harness.Driver, args ...string) {
	d.T.Helper()
	reply := withTimeout(d, "2s").Call(args...)
	d.T.Log(reply.Output)
	require.Contains(d.T, []string{"Unavailable", "Timeout"}, reply.Code, reply.Output)
}

func (s Subject) serverRestart(t *testing.T) {
	d := NewDriver(t, s.Pool)
	dir := d.Mount("m", harness.Named("data", "size", "16Mi"))
	d.Write(dir, "before")
	harness.Run(t, "sync", dir+"/file")

	start := outage(t, s.Server.Stop, s.Server.Start)
	requireNoAnswer(s.second(d), "delete", harness.Named("data"))
	start()

	awaitText(d, dir, "before")
	harness.Await(t, func() error {
		_, err := harness.Try(exec.Command("sh", "-c", `printf after | dd of="$0/file" conv=fsync`, dir))
		return err
	})
	d.Unmount(dir)
	require.Equal(t, "after", d.Read(d.Mount("m", harness.Named("data"))))
	Remove(d, "data", dir)
}

func (s Subject) serverHang(t *testing.T) {
	d := NewDriver(t, s.Pool)
	data := harness.Named("data")
	dir := d.Mount("m", harness.Named("data", "size", "16Mi"))
	d.Write(dir, "before")
	harness.Run(t, "sync", dir+"/file")
	want := "before"
	var writeUnsynced func(text string)
	if s.KeepsWrites {
		writeUnsynced = startWriter(t, dir)
	}

	resume := outage(t, s.Server.Pause, s.Server.Resume)
	if s.KeepsWrites {
		want = "cached"
		writeUnsynced(want)
	}
	requireNoAnswer(d, "provision", harness.Named("other", "size", "16Mi"))
	d.Unmount(dir)
	require.Empty(t, sandbox.Mounts(t, dir))
	if s.KeepsWrites {
		require.Len(t, sandbox.Mounts(t, d.PoolPath("clients")), 1, "the client stays, for the writes that it has")
		require.Contains(t, harness.Run(t, "cat", d.PoolPath("stowage.log")), "writes that its server has yet to take")
		require.Contains(t, withTimeout(d, "4s").Doctor(), "warning cached-writes")
	}
	resume()

	Settle(d)
	d.RequireNoLeftovers()
	other := s.second(d)
	require.Equal(t, want, other.Read(other.Mount("m", data)))
	Remove(other, "data", other.Path("m"))
}

// startWriter opens a volume's file as a container would, through a mount of its own. Its result has the
// process write over the file's start, and kills it while the text is still only in the client's cache.
func startWriter(t *testing.T, volume string) func(text string) {
	dir := sandbox.Dir(t)
	container := filepath.Join(dir, "container")
	harness.Run(t, "mount", "--bind", "--mkdir", volume, container)
	// It reads the file first, so that the write needs nothing of the server. It closes nothing, which would flush.
	script := `read -r _ <"$0"; { : 3>"$1/open"; read -r text; printf %s "$text"; : 3>"$1/written"; read -r _; } 1<>"$0"`
	writer := exec.Command("bash", "-c", script, container+"/file", dir)
	input, err := writer.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, writer.Start())
	await := func(name string) {
		harness.Await(t, func() error {
			_, err := os.Stat(filepath.Join(dir, name))
			return err
		})
	}
	await("open")
	harness.Run(t, "umount", "--lazy", container)
	return func(text string) {
		_, err := input.Write([]byte(text + "\n"))
		require.NoError(t, err)
		await("written")
		require.NoError(t, writer.Process.Signal(unix.SIGKILL))
		go func() { _ = writer.Wait() }() // the kernel may keep it until the server is back
	}
}
