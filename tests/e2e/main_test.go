//go:build e2e

// Package e2e tests the built programs on real Kubernetes.
package e2e

import (
	"fmt"
	"testing"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// The margin is off, so that these tests pass on a disk that is nearly full.
const imagePool = "backend: image\nsettings: {keepFree: 0}\n"

type pod = cluster.Pod

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../..", "e2e-programs"), Cgroups: true})
}

// onePool is a namespace, with a pool of the same name on one node.
type onePool struct {
	cluster.Namespace
	node   *cluster.Node
	driver harness.Driver
}

// newPool fails the test if the pool is left with a mount, a device or a record.
func newPool(t *testing.T, name string, node int, poolText string) onePool {
	c := cluster.Get(t)
	p := onePool{Namespace: c.Namespace(t, name), node: c.Nodes[node]}
	p.driver = p.node.Install(t, name, poolText)
	t.Cleanup(func() {
		if t.Failed() {
			log, _ := p.node.Try("tail -n 30 /var/lib/stowage/" + name + "/stowage.log")
			t.Log(log)
			return
		}
		p.Delete("pods", "--all")
		p.node.AwaitReleased(t, name)
		harness.Await(t, func() error {
			if devices := sandbox.LoopDevices("stowage/" + name); len(devices) > 0 {
				return fmt.Errorf("%s is left", devices)
			}
			return nil
		})
	})
	return p
}

func (p onePool) inline(options string) string {
	return fmt.Sprintf("flexVolume: {driver: stowage/%s, options: {%s}}", p.Name, options)
}

// staticClaim provisions a volume by hand, and binds the claim "data" to it.
func (p onePool) staticClaim(name, size, fsType string) {
	p.driver.OK("provision", harness.Named(name, "size", size, "fsType", fsType))
	p.Apply(
		fmt.Sprintf(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s}, provisioner: kubernetes.io/no-provisioner, allowVolumeExpansion: true}`, p.Name),
		fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: %s},
  spec: {storageClassName: %[2]s, capacity: {storage: %[3]s}, accessModes: [ReadWriteOnce], flexVolume: {driver: stowage/%[2]s}}}`, name, p.Name, size),
		cluster.Claim("data", p.Name, size, ""))
}

func (p onePool) claimant(name string) pod {
	return pod{Name: name, Node: p.node.Name, Volume: cluster.Claimed("data")}
}
