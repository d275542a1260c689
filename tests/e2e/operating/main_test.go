//go:build e2e

// Package operating tests what an operator does with a cluster: installing with Helm,
// looking at it, living with broken pools and nodes, upgrading and leaving. It has a
// cluster of its own, since each test changes the installation.
package operating

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

type pod = cluster.Pod

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "e2e-programs"), Cgroups: true})
}

var importing sync.Once

// operator is a namespace in a cluster whose nodes have the image.
type operator struct{ cluster.Namespace }

func newOperator(t *testing.T, namespace string) operator {
	c := cluster.Get(t)
	importing.Do(func() {
		for _, node := range c.Nodes {
			node.Import(t, harness.Program("stowage.tar"))
		}
	})
	o := operator{c.Namespace(t, namespace)}
	t.Cleanup(func() {
		if t.Failed() {
			o.LogAgents()
		}
	})
	return o
}

// pool is an item of the chart's pools, with its root on the disk of that name.
func pool(name, disk, fields string) string {
	return fmt.Sprintf("{name: %s, root: /var/lib/%s, %s}", name, disk, fields)
}

// The margin is off, so that sizes are as they seem.
const image = "backend: image, settings: {keepFree: 0}"

// mountDisk gives a node a disk whose content outlasts an unmount.
func (o operator) mountDisk(node *cluster.Node, disk string, mebibytes int) {
	o.T.Helper()
	node.Shell(o.T, fmt.Sprintf(`mkdir -p /run/disks/%[1]s /var/lib/%[1]s; mount -t tmpfs -o size=%[2]dm tmpfs /run/disks/%[1]s
		mount --make-private /run/disks/%[1]s; mount --bind /run/disks/%[1]s /var/lib/%[1]s`, disk, mebibytes))
}

func (o operator) tryHelm(args ...string) (string, error) {
	cmd := o.Command(harness.Tool("helm/bin/helm"), args...)
	cmd.Env = append(cmd.Env, "HOME="+sandbox.Dir(o.T))
	return harness.Try(cmd)
}

// helm runs install or upgrade with the values, and waits for the agents.
func (o operator) helm(verb, values string, flags ...string) {
	o.T.Helper()
	_, err := o.tryHelm(append([]string{verb, "stowage", "../../../install/chart", "--values", o.file(values)}, flags...)...)
	require.NoError(o.T, err)
	o.AwaitAgents()
}

func (o operator) file(text string) string {
	file := filepath.Join(sandbox.Dir(o.T), "file.yaml")
	require.NoError(o.T, os.WriteFile(file, []byte(text), 0o644))
	return file
}

// apply installs with `stowage-kube manifests`.
func (o operator) apply(pools []string, flags ...string) {
	o.T.Helper()
	for _, text := range pools {
		flags = append(flags, "--pool="+o.file(text))
	}
	o.System().Apply(o.stowage(append([]string{"manifests"}, flags...)...))
	o.AwaitAgents()
}

// stowage requires `kubectl stowage` to succeed.
func (o operator) stowage(args ...string) string {
	o.T.Helper()
	output, err := o.Stowage(args...)
	require.NoError(o.T, err)
	return output
}

// leave removes all that a test has installed, though not the data on the nodes.
func (o operator) leave() {
	o.T.Helper()
	o.Delete("pods,pvc", "--all")
	harness.Await(o.T, func() error { _, err := o.Stowage("uninstall"); return err })
	o.Delete("pv", "--all")
	_, err := o.tryHelm("uninstall", "stowage", "--ignore-not-found")
	require.NoError(o.T, err)
}

// decode returns a command's JSON, even if it failed.
func decode[Report any](o operator, args ...string) (report Report, err error) {
	o.T.Helper()
	output, err := o.Stowage(append(args, "-o", "json")...)
	require.NoError(o.T, json.Unmarshal([]byte(output), &report), "%v", err)
	return report, err
}

type poolRow struct {
	Node, Pool, Problem   string
	Size, Reserved, Free  int64
	Volumes               int
	Healthy, TakesVolumes bool
	SharesDiskWith        []string
}

// df returns the rows by NODE/POOL.
func (o operator) df(flags ...string) (map[string]poolRow, error) {
	o.T.Helper()
	rows, err := decode[[]poolRow](o, append([]string{"df"}, flags...)...)
	byPlace := map[string]poolRow{}
	for _, row := range rows {
		byPlace[row.Node+"/"+row.Pool] = row
	}
	return byPlace, err
}

// ls returns "NODE POOL NAME KIND CLAIM" for each row.
func (o operator) ls(flags ...string) (rows []string, err error) {
	o.T.Helper()
	listing, err := decode[struct {
		Volumes []struct{ Node, Pool, Name, Kind, Claim string }
	}](o, append([]string{"ls"}, flags...)...)
	for _, v := range listing.Volumes {
		rows = append(rows, fmt.Sprint(v.Node, " ", v.Pool, " ", v.Name, " ", v.Kind, " ", v.Claim))
	}
	return rows, err
}

// awaitOffers returns once the nodes that publish space for a class are just these.
func (o operator) awaitOffers(class, nodes string) {
	o.T.Helper()
	o.System().AwaitOutput("^"+nodes+"$", "get", "csistoragecapacities",
		fmt.Sprintf(`-o=jsonpath={.items[?(@.storageClassName==%q)].metadata.ownerReferences[0].name}`, class))
}

// start makes a claim and a pod with the same name, and returns the PV's.
func (o operator) start(name, class, size string, p pod) string {
	o.T.Helper()
	p.Name, p.Volume = name, cluster.Claimed(name)
	o.Apply(cluster.Claim(name, class, size, ""))
	o.Run(p)
	return o.Bound(name)
}

func (o operator) nodeOf(pod string) string { return o.Get("pod/"+pod, "{.spec.nodeName}") }
