//go:build e2e && soak

package sharedfs

import (
	"testing"

	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/internal/shares"
)

func TestNFSThoroughly(t *testing.T) {
	t.Parallel()
	if !guest.Inside() {
		guest.Rerun(t, nfsGuest)
		return
	}
	_, subject := startNFS(t)
	shares.RunThorough(t, subject)
}

// Version 3 has its locks from the node's own rpc.statd, so the second node stays in the
// first's network. It gets a client of its own by naming the server by another address.
func TestNFSVersion3(t *testing.T) {
	t.Parallel()
	if !guest.Inside() {
		guest.Rerun(t, nfsGuest)
		return
	}
	server, subject := startNFS(t)
	path := server.Dir + "/kube"
	subject.Pool, subject.SecondPool, subject.SecondWrapper = nfsPool("127.0.0.1", path, "vers=3"), nfsPool("192.0.2.1", path, "vers=3"), nil
	shares.Run(t, subject)
}

func TestNFSOnGanesha(t *testing.T) {
	t.Parallel()
	if !guest.Inside() {
		servers.StartGanesha(t)
		guest.Rerun(t, nfsGuest)
		return
	}
	// Mounts with different versions do not share a client.
	shares.Run(t, shares.Subject{Pool: nfsPool(harness.HostIP, "/kube", "vers=4.1"), SecondPool: nfsPool(harness.HostIP, "/kube", "vers=4.0")})
}
