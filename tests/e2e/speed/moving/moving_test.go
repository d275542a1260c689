//go:build e2e

// Package moving times a move against rsync, between the two nodes of a cluster of its own.
package moving

import (
	"crypto/rand"
	"fmt"
	"maps"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/copies"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/trees"
	"stowage/tests/sandbox"
)

const (
	rounds, size = 3, "2Gi"

	// source is on the first node, and target on the second.
	source, target = "/var/lib/source", "/var/lib/target"

	rsyncConfig = "uid = 0\ngid = 0\nuse chroot = no\nmunge symlinks = no\nreverse lookup = no\n[target]\npath = " + target + "\nread only = no\n"
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../../..", "e2e-programs"), Cgroups: true})
}

type bench struct {
	cluster.Namespace
	from, to harness.Driver
	dir      string

	count, fileSize int
	times           map[string][]float64
	megabytes       float64
}

func (b *bench) time(name string, op func()) {
	start := time.Now()
	op()
	b.times[name] = append(b.times[name], time.Since(start).Seconds())
}

func (b *bench) median(name string) float64 {
	return slices.Sorted(slices.Values(b.times[name]))[rounds/2]
}

func (b *bench) settle() { harness.Run(b.T, "sync", "--file-system", b.Nodes[0].Path(source), b.dir) }

// rsync has its volume made and mounted beforehand.
func (b *bench) rsync() {
	b.to.OK("mount", target, harness.Named("target", "size", size))
	b.settle()
	b.time("rsync", func() {
		b.time("rsync-unsynced", func() {
			b.Nodes[0].Shell(b.T, fmt.Sprintf("rsync -aHAXS %s/ rsync://%s/target", source, b.Nodes[1].IP))
		})
		b.Nodes[1].Shell(b.T, "sync --file-system "+target)
	})
	b.to.Unmount(target)
	b.to.Text("rm", "target")
}

// copy runs the data path alone, under TLS. The source stays mounted, as a directory, so that every contender finds it in memory.
func (b *bench) copy(name string, change func()) {
	tunnel := func(node int, role string) *exec.Cmd {
		argv := append(b.Nodes[node].Enter(), "/usr/bin/time", "-f%M", "-o", b.dir+"/"+role, harness.Program("stowage-kube"), "tunnel", "--pool=local", role)
		return exec.Command(argv[0], argv[1:]...)
	}
	b.settle()
	var c copies.Copy
	b.time("first-pass", func() {
		c = copies.Tunnelled(b.T, tunnel(0, "send"), tunnel(1, "receive"), copies.Job{Dir: source},
			copies.Job{Options: map[string]string{"name": "target", "size": size}}, b.Nodes[1].IP)
		c.AwaitFirstPass()
	})
	change()
	b.settle() // as the unmount of a stopped pod does
	b.time(name, func() { c.Complete() })
	first, last := b.times["first-pass"], b.times[name]
	b.times["copy/"+name] = append(b.times["copy/"+name], first[len(first)-1]+last[len(last)-1])
	for _, role := range []string{"send", "receive"} {
		kibibytes, err := strconv.Atoi(harness.Run(b.T, "cat", b.dir+"/"+role))
		require.NoError(b.T, err)
		b.megabytes = max(b.megabytes, float64(kibibytes)*1024/1e6)
	}
	b.to.Text("rm", "target")
}

// overwrite changes a hundredth of all the data, in pieces of at most 8 KiB at random places in the first so many files.
func (b *bench) overwrite(files int) {
	piece := make([]byte, min(b.fileSize, 8<<10))
	for range b.count * b.fileSize / 100 / len(piece) {
		f, err := os.OpenFile(trees.UniformFile(b.Nodes[0].Path(source), mathrand.N(files)), os.O_WRONLY, 0)
		require.NoError(b.T, err)
		_, _ = rand.Read(piece)
		_, err = f.WriteAt(piece, int64(mathrand.N(b.fileSize/len(piece))*len(piece)))
		require.NoError(b.T, err)
		require.NoError(b.T, f.Close())
	}
}

// move takes the source for a hostPath PV, which is retained, and so can be moved again.
func (b *bench) move() {
	b.Apply(fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: source}, spec: {storageClassName: by-hand, capacity: {storage: %s},
  accessModes: [ReadWriteOnce], hostPath: {path: %s}, claimRef: {namespace: %s, name: data},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node1]}]}]}}}}`, size, source, b.Name),
		cluster.Claim("data", "by-hand", size, "volumeName: source"))
	b.Bound("data")
	b.settle()
	b.time("move", func() {
		_, err := b.Stowage("move", "data", "-n", b.Name, "--to-node=node2", "--to-class=stowage-local")
		require.NoError(b.T, err)
	})
	b.Kubectl("patch", "pv", b.Bound("data"), "--patch", `{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}`)
	b.Delete("pvc/data", "pv/source")
	b.AwaitOutput("^$", "get", "pv", "-o=name")
}

func BenchmarkMovingAgainstRsync(outer *testing.B) {
	sandbox.Need(outer, "rsync", "/usr/bin/time")
	c, dir := cluster.Get(outer), sandbox.Dir(outer)
	ns := c.Namespace(outer, "moving")
	for _, node := range c.Nodes {
		node.Import(outer, harness.Program("stowage.tar"))
	}
	require.NoError(outer, os.WriteFile(dir+"/local.yaml", []byte("name: local\nbackend: image\nsettings: {keepFree: 0}\n"), 0o644))
	manifests, err := c.Stowage("manifests", "--pool="+dir+"/local.yaml")
	require.NoError(outer, err)
	ns.System().Apply(manifests)
	ns.AwaitAgents()
	require.NoError(outer, os.WriteFile(dir+"/rsyncd.conf", []byte(rsyncConfig), 0o644))
	defer c.Nodes[1].Daemon(outer, "rsync", "--daemon", "--no-detach", "--address="+c.Nodes[1].IP, "--config="+dir+"/rsyncd.conf").Kill(outer)

	for _, files := range []struct {
		name        string
		count, size int
	}{{"large", 16, 64 << 20}, {"small", 100_000, 1000}} {
		outer.Run(files.name, func(t *testing.B) {
			ns.T = t
			b := bench{ns, c.Nodes[0].Driver(t, "local"), c.Nodes[1].Driver(t, "local"), dir, files.count, files.size, map[string][]float64{}, 0}
			b.from.OK("mount", source, harness.Named("source", "size", size))
			trees.Uniform(t, c.Nodes[0].Path(source), b.count, b.fileSize)
			for range rounds {
				b.rsync()
				b.copy("last-pass", func() { b.overwrite(b.count) })
				if files.name == "large" {
					b.copy("last-pass-one-file", func() { b.overwrite(1) })
				}
				b.move()
			}
			b.from.Unmount(source)
			b.from.Text("rm", "source")
			b.report(t)
		})
	}
}

func (b *bench) report(t *testing.B) {
	for _, name := range slices.Sorted(maps.Keys(b.times)) {
		t.Logf("%s: %.2f s", name, b.times[name])
	}
	t.ReportMetric(b.median("move")/b.median("rsync"), "move/rsync")
	t.ReportMetric(b.median("copy/last-pass")/b.median("rsync"), "copy/rsync")
	for _, name := range []string{"last-pass", "last-pass-one-file"} {
		if b.times[name] != nil {
			t.ReportMetric(b.median(name)/b.median("copy/"+name), name+"/copy")
		}
	}
	t.ReportMetric(b.megabytes, "MB")
}
