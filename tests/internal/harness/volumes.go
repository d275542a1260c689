package harness

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/sandbox"
)

// Mount mounts a volume, and returns the directory.
func (d Driver) Mount(dir, options string) string {
	d.T.Helper()
	d.OK("mount", d.Path(dir), options)
	return d.Path(dir)
}

// Unmount unmounts each directory, and requires that to succeed.
func (d Driver) Unmount(dirs ...string) {
	d.T.Helper()
	for _, dir := range dirs {
		d.OK("unmount", dir)
	}
}

// Seed makes the volume "data", with a file that RequireSeed looks for.
func (d Driver) Seed(more ...string) {
	d.T.Helper()
	dir := d.Mount("seed", Named("data", append([]string{"size", "16Mi"}, more...)...))
	d.Write(dir, "precious")
	d.Unmount(dir)
}

// RequireSeed mounts the volume "data", and checks that it still has the file from Seed.
func (d Driver) RequireSeed() {
	d.T.Helper()
	dir := d.Mount("seed", Named("data"))
	require.Equal(d.T, "precious", d.Read(dir))
	d.Unmount(dir)
}

// withoutForks lasts until its result is called. A child that another test
// starts has our descriptors until its exec, and would keep a mount busy.
func withoutForks() (end func()) {
	syscall.ForkLock.RLock()
	return syscall.ForkLock.RUnlock
}

// Write puts a file into a volume.
func (d Driver) Write(dir, text string) {
	d.T.Helper()
	defer withoutForks()()
	require.NoError(d.T, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o644))
}

// Read returns the text that Write stored, or "" if there is none.
func (d Driver) Read(dir string) string {
	d.T.Helper()
	require.Len(d.T, sandbox.Mounts(d.T, dir), 1)
	defer withoutForks()()
	text, err := os.ReadFile(filepath.Join(dir, "file"))
	if !os.IsNotExist(err) {
		require.NoError(d.T, err)
	}
	return string(text)
}

// deviceText is how much of a device WriteDevice and ReadDevice use.
const deviceText = 512

// WriteDevice puts text at the start of a raw block volume, and leaves it in the cache.
func (d Driver) WriteDevice(path, text string) {
	d.T.Helper()
	require.Len(d.T, sandbox.Mounts(d.T, path), 1)
	defer withoutForks()()
	require.NoError(d.T, os.WriteFile(path, []byte(text+strings.Repeat("\x00", deviceText-len(text))), 0))
}

// ReadDevice returns the text that WriteDevice stored, or "" if there is none.
func (d Driver) ReadDevice(path string) string {
	d.T.Helper()
	require.Len(d.T, sandbox.Mounts(d.T, path), 1)
	return strings.TrimRight(Run(d.T, "head", "-c", strconv.Itoa(deviceText), path), "\x00")
}

// DeviceSize returns a device's size as the kernel reports it.
func (d Driver) DeviceSize(path string) int64 {
	d.T.Helper()
	size, err := strconv.ParseInt(Run(d.T, "blockdev", "--getsize64", path), 10, 64)
	require.NoError(d.T, err)
	return size
}

// KillAt runs a call that dies by SIGKILL at a step.
func (d Driver) KillAt(step string, args ...string) {
	d.T.Helper()
	cmd := d.WithFault("kill:" + step).Command(args...)
	output, _ := cmd.CombinedOutput()
	status, _ := cmd.ProcessState.Sys().(syscall.WaitStatus)
	require.Equal(d.T, unix.SIGKILL, status.Signal(), "%q never reached %s: %s", args, step, output)
}

// AtOnce runs the calls concurrently, and counts their error codes. A success counts under "".
func (d Driver) AtOnce(calls ...[]string) map[string]int {
	codes := map[string]int{}
	var mutex sync.Mutex
	var running sync.WaitGroup
	for _, args := range calls {
		running.Go(func() {
			reply := d.Call(args...)
			mutex.Lock()
			defer mutex.Unlock()
			codes[reply.Code]++
			if reply.Code != "" {
				d.T.Logf("%q: %s", args, reply.Message)
			}
		})
	}
	running.Wait()
	return codes
}

// Doctor runs doctor, and returns each finding as "SEVERITY CHECK", followed by " fixable" if it is. It checks that the
// exit status matches the findings.
func (d Driver) Doctor(flags ...string) (findings []string) {
	d.T.Helper()
	output, exit := d.Command(append([]string{"doctor", "-o", "json"}, flags...)...).Output()
	var diagnosis struct {
		Healthy  bool `json:"healthy"`
		Findings []struct {
			Check    string `json:"check"`
			Severity string `json:"severity"`
			Problem  string `json:"problem"`
			Remedy   string `json:"remedy"`
			Fixable  bool   `json:"fixable"`
		} `json:"findings"`
	}
	require.NoError(d.T, json.Unmarshal(output, &diagnosis), "%s", output)
	hasFault := false
	for _, f := range diagnosis.Findings {
		d.T.Logf("%s: %s", f.Check, f.Problem)
		require.NotEmpty(d.T, f.Remedy)
		hasFault = hasFault || f.Severity == "fault"
		findings = append(findings, f.Severity+" "+f.Check+map[bool]string{true: " fixable"}[f.Fixable])
	}
	require.Equal(d.T, hasFault, exit != nil)
	require.Equal(d.T, hasFault, !diagnosis.Healthy)
	return findings
}
