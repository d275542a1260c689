package harness

import (
	"bytes"
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/sandbox"
)

// Reply is the driver's reply. It is declared here and not imported, so that a change to the public interface fails a
// test.
type Reply struct {
	Status       string          `json:"status"`
	Code         string          `json:"code"`
	Message      string          `json:"message"`
	Device       string          `json:"device"`
	Attached     *bool           `json:"attached"`
	Capabilities map[string]bool `json:"capabilities"`
	VolumeName   string          `json:"volumeName"`
	Volume       struct {
		Size   int64  `json:"size"`
		FSType string `json:"fsType"`
		Reach  string `json:"reach"`

		Annotations map[string]string `json:"annotations"`
	} `json:"volume"`

	Output string `json:"-"`
}

// Volume is a row of `ls -o json`.
type Volume struct {
	Name       string `json:"name"`
	Key        string `json:"key"`
	Size       int64  `json:"size"`
	Used       int64  `json:"used"`
	FSType     string `json:"fsType"`
	VolumeMode string `json:"volumeMode"`
	Owner      string `json:"owner"`
	Claim      string `json:"claim"`
	Growing    bool   `json:"growing"`
	AttachedTo string `json:"attachedTo"`
	Mounts     []struct {
		Dir      string `json:"dir"`
		ReadOnly bool   `json:"readOnly"`
	} `json:"mounts"`
}

// Options is a call's JSON argument.
type Options map[string]string

// JSON encodes the options, together with more, which alternates keys and values.
func (o Options) JSON(more ...string) string {
	all := Options{}
	maps.Copy(all, o)
	for pair := range slices.Chunk(more, 2) {
		all[pair[0]] = pair[1]
	}
	text, _ := json.Marshal(all)
	return string(text)
}

// Named returns the options that an operator would type for a volume, as JSON.
func Named(name string, more ...string) string { return Options{"name": name}.JSON(more...) }

// FromPod returns the JSON with which a kubelet mounts a volume.
func FromPod(namespace, name string, more ...string) string {
	return Options{
		"kubernetes.io/pvOrVolumeName":      name,
		"kubernetes.io/fsType":              "",
		"kubernetes.io/readwrite":           "rw",
		"kubernetes.io/pod.name":            "app",
		"kubernetes.io/pod.namespace":       namespace,
		"kubernetes.io/pod.uid":             "7c1f0a52-93be-4d27-8e65-0b4a9d3c1e78",
		"kubernetes.io/serviceAccount.name": "default",
	}.JSON(more...)
}

// Driver is the built driver with a pool of its own.
type Driver struct {
	T    testing.TB
	Pool string

	// Dir is the test's own, and Root, inside it, is the pool's.
	Dir, Root string

	// Argv starts every command line, and Env is its whole environment.
	Argv, Env []string
}

// NewDriver returns a driver with a pool named "local". poolText is the rest of its pool.yaml. The test fails if it
// leaves a mount, a device or a record.
func NewDriver(t testing.TB, poolText string) Driver {
	return NewNamedDriver(t, "local", poolText)
}

// NewNamedDriver is NewDriver for storage that tests share, where each needs its own pool.
func NewNamedDriver(t testing.TB, pool, poolText string) Driver {
	d := Driver{T: t, Pool: pool, Dir: sandbox.Dir(t), Argv: []string{Program("stowage")}}
	d.Root = d.Path("root")
	d.Env = []string{"STOWAGE_ROOT=" + d.Root}
	if poolText != "" {
		d.Env = append(d.Env, "STOWAGE_POOL="+d.WriteFile("pool.yaml", "name: "+pool+"\n"+poolText))
	}
	t.Cleanup(func() {
		if !t.Failed() {
			require.Empty(t, sandbox.Mounts(t, d.Dir))
			d.RequireNoLeftovers()
		}
	})
	return d
}

// RequireNoLeftovers fails if the pool has a mount, a device or a record.
func (d Driver) RequireNoLeftovers() {
	d.T.Helper()
	require.Empty(d.T, sandbox.Leftovers(d.T, d.PoolPath()))
}

// Path returns a path below the test's directory.
func (d Driver) Path(elements ...string) string {
	return filepath.Join(d.Dir, filepath.Join(elements...))
}

// PoolPath returns a path below the pool's directory.
func (d Driver) PoolPath(elements ...string) string {
	return filepath.Join(d.Root, d.Pool, filepath.Join(elements...))
}

// WriteFile writes an executable file below the test's directory.
func (d Driver) WriteFile(name, text string) string {
	d.T.Helper()
	path := d.Path(name)
	require.NoError(d.T, os.MkdirAll(filepath.Dir(path), 0o755))
	// By a child, or a fork in a parallel test could hold it open for writing.
	write := exec.Command("sh", "-c", `cat >"$0" && chmod 755 "$0"`, path)
	write.Stdin = strings.NewReader(text)
	require.NoError(d.T, write.Run())
	return path
}

// With returns a copy of the driver with more environment variables.
func (d Driver) With(env ...string) Driver {
	d.Env = slices.Concat(d.Env, env)
	return d
}

// Under returns a copy of the driver that is run through a wrapper command.
func (d Driver) Under(wrapper ...string) Driver {
	d.Argv = slices.Concat(wrapper, d.Argv)
	return d
}

// WithFault returns a copy of the driver that runs the build with fault hooks, with the fault ACTION:STEP armed.
func (d Driver) WithFault(fault string) Driver {
	d.Argv = append(slices.Clone(d.Argv[:len(d.Argv)-1]), Program("stowage-faults"))
	return d.With("STOWAGE_FAULT=" + fault)
}

// WithTool returns a copy of the driver for which a shell script replaces a tool. In the script, $REAL is the real
// tool.
func (d Driver) WithTool(name, script string) Driver {
	d.T.Helper()
	tool, err := exec.LookPath(name)
	require.NoError(d.T, err)
	return d.With("PATH=" + filepath.Dir(d.WriteFile("tools/"+name, "#!/bin/sh\nREAL="+tool+"\n"+script+"\n")))
}

// Command returns a call that has not been started.
func (d Driver) Command(args ...string) *exec.Cmd {
	cmd := exec.Command(d.Argv[0], slices.Concat(d.Argv[1:], args)...)
	cmd.Env, cmd.Dir = append([]string{}, d.Env...), d.Dir
	return cmd
}

// Call runs a verb and checks that it follows the protocol: both output streams together are one JSON object, a Failure
// has a code and a message, and the exit status matches. It may be used from any goroutine.
func (d Driver) Call(args ...string) (reply Reply) {
	d.T.Helper()
	cmd := d.Command(args...)
	output, _ := cmd.CombinedOutput()
	reply.Output = string(output)
	wantExit := 1
	switch err := json.Unmarshal(output, &reply); {
	case err != nil || !bytes.HasPrefix(output, []byte("{")):
		d.T.Errorf("%q printed %q, which is not one JSON object", args, output)
	case reply.Status == "Success":
		wantExit = 0
	case reply.Status == "Not supported":
	case reply.Status != "Failure" || reply.Code == "" || reply.Message == "":
		d.T.Errorf("%q: malformed reply %s", args, output)
	}
	if strings.Contains(strings.Join(args, " "), "kubernetes.io/secret/") {
		wantExit = 0
	}
	if exit := cmd.ProcessState.ExitCode(); exit != wantExit {
		d.T.Errorf("%q exited %d with %s", args, exit, output)
	}
	return reply
}

// OK requires a verb to succeed.
func (d Driver) OK(args ...string) Reply {
	d.T.Helper()
	reply := d.Call(args...)
	require.Equal(d.T, "Success", reply.Status, "%q: %s", args, reply.Output)
	return reply
}

// Fails requires a verb to fail with the code, and returns its message.
func (d Driver) Fails(code string, args ...string) string {
	d.T.Helper()
	reply := d.Call(args...)
	require.Equal(d.T, code, reply.Code, "%q: %s", args, reply.Output)
	return reply.Message
}

// Text requires an operator's command to succeed, and returns what it printed.
func (d Driver) Text(args ...string) string {
	d.T.Helper()
	output, err := d.Command(args...).CombinedOutput()
	require.NoError(d.T, err, "%q: %s", args, output)
	return string(output)
}

// Volumes lists the pool.
func (d Driver) Volumes() (volumes []Volume) {
	d.T.Helper()
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("ls", "-o", "json")), &volumes))
	return volumes
}

// Names lists the names of the pool's volumes.
func (d Driver) Names() (names []string) {
	d.T.Helper()
	for _, v := range d.Volumes() {
		names = append(names, v.Name)
	}
	return names
}

// Describe returns one volume.
func (d Driver) Describe(name string) (v Volume) {
	d.T.Helper()
	require.NoError(d.T, json.Unmarshal([]byte(d.Text("describe", "-o", "json", "--", name)), &v))
	return v
}
