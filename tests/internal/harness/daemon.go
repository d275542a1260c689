package harness

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// patience is long, since it is only ever used up by a test that fails.
const patience = 2 * time.Minute

// Await retries until try returns no error.
func Await(t testing.TB, try func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		err := try()
		if err == nil || time.Now().After(deadline) {
			require.NoError(t, err)
			return
		}
		time.Sleep(pause)
	}
}

// AwaitStopped waits until a process has been stopped by SIGSTOP.
func AwaitStopped(t testing.TB, pid int) {
	t.Helper()
	Await(t, func() error {
		_, err := Try(exec.Command("grep", "State:.T", fmt.Sprint("/proc/", pid, "/status")))
		return err
	})
}

// HostIP is the sandbox's own address, which a cluster's nodes and pods can reach.
// It is that of the Service "kubernetes", so pods find the API with no kube-proxy.
const HostIP = "10.96.0.1"

// AddHostIP gives the sandbox the address HostIP. It is idempotent.
func AddHostIP(t testing.TB) {
	t.Helper()
	Run(t, "ip", "address", "replace", HostIP+"/32", "dev", "lo")
}

// LogFile returns the path of a log. It is in STOWAGE_TEST_LOGS if that is set, so that it outlasts the run.
func LogFile(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("STOWAGE_TEST_LOGS"), os.TempDir()), name+".log")
}

// Daemon is a server that a test has started. The sandbox ends it, if the test does not.
type Daemon struct {
	Argv []string
	Env  []string
	Log  string

	// Wrapped says that Argv starts with a wrapper that forks the server.
	Wrapped bool

	process *os.Process
	exited  chan struct{}
}

// Start starts the server, or starts it again.
func (d *Daemon) Start(t testing.TB) *Daemon {
	t.Helper()
	log, err := os.OpenFile(d.Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	require.NoError(t, err)
	defer log.Close()
	cmd := exec.Command(d.Argv[0], d.Argv[1:]...)
	cmd.Env = append([]string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, d.Env...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = "/", log, log
	require.NoError(t, cmd.Start())
	exited := make(chan struct{})
	d.process, d.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	return d
}

// Pid returns the process ID of the server itself.
func (d *Daemon) Pid(t testing.TB) int {
	t.Helper()
	if !d.Wrapped {
		return d.process.Pid
	}
	child, err := exec.Command("pgrep", "-P", strconv.Itoa(d.process.Pid)).Output()
	require.NoError(t, err, "%s is not running", d.Argv)
	pid, err := strconv.Atoi(strings.TrimSpace(string(child)))
	require.NoError(t, err)
	return pid
}

// Signal signals the server.
func (d *Daemon) Signal(t testing.TB, signal unix.Signal) {
	t.Helper()
	require.NoError(t, unix.Kill(d.Pid(t), signal))
}

// Kill ends the server as a crash would.
func (d *Daemon) Kill(t testing.TB) {
	t.Helper()
	d.Signal(t, unix.SIGKILL)
	d.AwaitExit()
}

// AwaitExit returns once the server has ended.
func (d *Daemon) AwaitExit() { <-d.exited }

// Run requires a command to succeed, and returns its standard output, trimmed.
func Run(t testing.TB, argv ...string) string {
	t.Helper()
	output, err := Try(exec.Command(argv[0], argv[1:]...))
	require.NoError(t, err)
	return output
}

// Try returns a command's standard output, trimmed. Its error includes all of the command's output.
func Try(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s%s", cmd, err, output, &stderr)
	}
	return strings.TrimSpace(string(output)), err
}
