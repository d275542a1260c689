//go:build e2e

// Package csi tests `stowage-kube csi` through its socket, against the kernel and a real Ceph, with no cluster.
package csi

import (
	"os"
	"testing"

	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

const (
	imagePool = "backend: image\n"
	dirPool   = "backend: dir\n"
)

func TestMain(m *testing.M) {
	if config := os.Getenv(sanityVariable); config != "" {
		os.Exit(runSanity(config))
	}
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "e2e-programs"), Cgroups: true})
}

// cephPool maps through FUSE, which any host's kernel has.
func cephPool(t *testing.T) string {
	ceph := servers.GetCeph(t)
	return ceph.Pool("mapper: fuse, keyFile: " + ceph.KeyFile)
}
