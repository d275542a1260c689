//go:build e2e

// Package moving tests move, evacuate and convert. It has a cluster of its own, since it empties nodes and kills agents.
package moving

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/manual"
	"stowage/tests/sandbox"
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "e2e-programs"), Cgroups: true})
}

var installing sync.Once

// rig is a namespace in a cluster that has the pools fast and bulk.
type rig struct{ cluster.Namespace }

func newRig(t *testing.T, namespace string) rig {
	r := rig{cluster.Get(t).Namespace(t, namespace)}
	installing.Do(func() {
		for _, node := range r.Nodes {
			node.Import(t, harness.Program("stowage.tar"))
		}
		r.install()
	})
	return r
}

func (r rig) install(morePools ...string) {
	args := []string{"manifests"}
	for _, text := range append(morePools, "name: fast\nbackend: image\ncsi: true\nsettings: {keepFree: 0}", "name: bulk\nbackend: dir") {
		file := filepath.Join(sandbox.Dir(r.T), "pool.yaml")
		require.NoError(r.T, os.WriteFile(file, []byte(text), 0o644))
		args = append(args, "--pool="+file)
	}
	manifests, err := r.Stowage(args...)
	require.NoError(r.T, err)
	r.System().Apply(manifests)
	r.AwaitAgents()
}

// command runs in the rig's namespace, with time for nodes that share a busy machine.
func (r rig) command(fault string, args ...string) *exec.Cmd {
	if slices.Contains([]string{"move", "convert", "snapshot", "restore", "export"}, args[0]) {
		args = append(args[:len(args):len(args)], "-n", r.Name)
	}
	cmd := r.Command(harness.Program("stowage-kube-faults"), append(args[:len(args):len(args)], "--timeout=2m")...)
	cmd.Env = append(cmd.Env, "STOWAGE_FAULT="+fault)
	return cmd
}

func (r rig) try(args ...string) (string, error) { return harness.Try(r.command("", args...)) }

func (r rig) stowage(args ...string) string {
	r.T.Helper()
	output, err := r.try(args...)
	require.NoError(r.T, err)
	return output
}

func (r rig) killAt(step string, args ...string) {
	r.T.Helper()
	_, err := harness.Try(r.command("kill:move-"+step, args...))
	require.ErrorContains(r.T, err, "killed")
}

// running is a command in the background.
type running struct {
	*exec.Cmd
	t      testing.TB
	mutex  sync.Mutex
	output bytes.Buffer
}

func (r rig) start(fault string, args ...string) *running {
	p := &running{Cmd: r.command(fault, args...), t: r.T}
	p.Stdout, p.Stderr = p, p
	require.NoError(r.T, p.Start())
	r.T.Cleanup(func() {
		_ = p.Process.Kill() // it has ended, unless the test has failed
		if r.T.Failed() {
			r.T.Logf("%s:\n%s", p.Args[1:], p.said())
		}
	})
	return p
}

func (p *running) Write(text []byte) (int, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.output.Write(text)
}

func (p *running) said() string {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.output.String()
}

func (p *running) awaitSaying(text string) {
	p.t.Helper()
	harness.Await(p.t, func() error {
		if !strings.Contains(p.said(), text) {
			return fmt.Errorf("it has not said %q", text)
		}
		return nil
	})
}

func (p *running) signal(signal unix.Signal) { require.NoError(p.t, p.Process.Signal(signal)) }

// example runs the manual's block that starts so.
func (r rig) example(start string) string {
	r.T.Helper()
	block := regexp.MustCompile("```sh\n(" + regexp.QuoteMeta(start) + "(?s:.*?))```").FindStringSubmatch(manual.Read(r.T, "../../../docs/moving.md"))
	require.NotNil(r.T, block, "no example starts with %s", start)
	output, err := harness.Try(r.Command("sh", "-ec", block[1]))
	require.NoError(r.T, err)
	return output
}

// driverOf returns where a PV has its volume.
func (r rig) driverOf(pv string) (*cluster.Node, harness.Driver) {
	r.T.Helper()
	node := r.Nodes[0]
	if r.Get("pv/"+pv, "{.metadata.annotations.stowage/node}") != node.Name {
		node = r.Nodes[1]
	}
	return node, node.Driver(r.T, strings.TrimPrefix(filepath.Ext(pv), "."))
}

// requireOnly checks that a claim is bound on a node, and that no other PV or volume is left of it.
func (r rig) requireOnly(claim string, node *cluster.Node) {
	r.T.Helper()
	pv := r.Get("pvc/"+claim, "{.spec.volumeName}")
	require.Equal(r.T, "Bound", r.Get("pvc/"+claim, "{.status.phase}{.metadata.annotations.stowage/move}"))
	require.Equal(r.T, node.Name+" Bound Delete",
		r.Get("pv/"+pv, "{.metadata.annotations.stowage/node} {.status.phase} {.spec.persistentVolumeReclaimPolicy}{.metadata.annotations.stowage/move}"))
	all := r.Kubectl("get", "pv", `-o=jsonpath={range .items[*]}{.spec.claimRef.namespace}/{.spec.claimRef.name} {.spec.flexVolume.driver}{.spec.csi.driver}{"\n"}{end}`)
	require.Len(r.T, regexp.MustCompile(r.Name+"/"+claim+" .*stowage").FindAllString(all, -1), 1, all)
	var volumes []string
	for _, n := range r.Nodes {
		for _, pool := range []string{"fast", "bulk"} {
			for _, v := range n.Driver(r.T, pool).Volumes() {
				if v.Claim == r.Name+"/"+claim {
					volumes = append(volumes, v.Name)
				}
			}
		}
	}
	require.Equal(r.T, []string{pv}, volumes)
}
