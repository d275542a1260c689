//go:build e2e

package storage

import (
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

func portworxPool(t *testing.T) string {
	return "backend: portworx\nsettings: {tokenFile: " + servers.GetOpenstorage(t).TokenFile + "}\n"
}

func TestParametersAndClaimLabelsReachTheServer(t *testing.T) {
	t.Parallel()
	server, d := servers.GetOpenstorage(t), harness.NewNamedDriver(t, "spec", portworxPool(t))
	made := d.OK("provision", named("data", "size", "1M", "FS", "xfs", "repl", "2", "journal", "yes", "labels", "tier=gold",
		"kubernetes.io/claim.label/app", "shop", "kubernetes.io/claim.label/tier", "forged")).Volume
	require.Equal(t, backends.GiB, made.Size)
	require.Equal(t, "xfs one-node", made.FSType+" "+made.Reach)

	dir := d.Mount("m", named("data"))
	d.OK("expandfs", named("data"), "", dir, "1500M", "1G")
	harness.Run(t, "fallocate", "--length=1500M", dir+"/big")
	d.Unmount(dir)
	for _, text := range []string{`"app":"shop"`, `"tier":"gold"`, `"ha_level":2`, `"journal":true`, `"size":2147483648`} {
		require.Contains(t, server.Volumes(t), text)
	}
	d.OK("delete", named("data"))
	for _, wrong := range [][]string{{"repl", "two"}, {"rep", "2"}, {"io_profile", "fast"}, {"kubernetes.io/claim.manyNodes", "true"}} {
		d.Fails("Invalid", "provision", named("data", append(wrong, "size", "1Gi")...))
	}
}

func TestASharedPortworxVolume(t *testing.T) {
	t.Parallel()
	a, b := harness.NewNamedDriver(t, "shared", portworxPool(t)), harness.NewNamedDriver(t, "shared", portworxPool(t))
	require.Equal(t, "many-nodes", a.OK("provision", named("data", "size", "1Gi", "shared", "true", "kubernetes.io/claim.manyNodes", "true")).Volume.Reach)
	onA, onB := a.Mount("m", named("data")), b.Mount("m", named("data", "readOnly", "true"))
	a.Write(onA, "shared")
	require.ErrorIs(t, os.Remove(onB+"/file"), unix.EROFS)
	a.Unmount(onA)
	a.Fails("InUse", "delete", named("data"))
	require.Equal(t, "shared", b.Read(onB))
	b.Unmount(onB)
	a.OK("delete", named("data"))
}

func TestAnExistingPortworxVolume(t *testing.T) {
	t.Parallel()
	server, d := servers.GetOpenstorage(t), harness.NewNamedDriver(t, "borrow", portworxPool(t))
	server.Create(t, "old")
	options := fromPod("shop", "static.pv", "existing", "old")
	dir := d.Mount("m", options)
	require.DirExists(t, dir+"/lost+found", "it is served as it was")
	d.Unmount(dir)
	d.Fails("Denied", "delete", options)

	// A volume that only has the name of one of ours.
	server.Create(t, backends.Key("borrow", "namesake"))
	d.Fails("Conflict", "delete", named("namesake"))
	require.Empty(t, d.Volumes())
}

// The open server has no TLS of its own, so a proxy stands before it.
func TestTokensAndTLS(t *testing.T) {
	t.Parallel()
	server := servers.GetOpenstorage(t)
	headers := make(chan http.Header, 1000)
	proxy := httptest.NewUnstartedServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		headers <- r.In.Header
		r.SetURL(&url.URL{Scheme: "http", Host: "127.0.0.1:9001"})
	}})
	proxy.Config.ErrorLog = log.New(io.Discard, "", 0)
	proxy.StartTLS()
	defer proxy.Close()
	options := func(token string) string {
		return fromPod("shop", "data", "size", "1Gi", "kubernetes.io/secret/auth-token", encoded(token))
	}
	pool := "backend: portworx\ninline: {}\nsettings: {endpoint: '" + proxy.URL + "'"
	untrusting := harness.NewNamedDriver(t, "tls", pool+"}")
	require.Contains(t, untrusting.Fails("Denied", "mount", untrusting.Path("m"), options(server.Token)), "caFile")
	require.Empty(t, headers)

	d := harness.NewNamedDriver(t, "tls", pool+", caFile: ca.pem}")
	d.WriteFile("root/tls/credentials/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: proxy.Certificate().Raw})))
	const awkward = `a,b$c!d "e'f\g`
	requireNowhere(d, awkward, d.Fails("Denied", "mount", d.Path("m"), options(awkward+"\n")))
	first := <-headers
	require.Equal(t, "Basic "+awkward, first.Get("Authorization"))
	require.Equal(t, "pxd-sched/v1", first.Get("User-Agent"))
	forged := servers.Token("another secret")
	requireNowhere(d, forged, d.Fails("Denied", "mount", d.Path("m"), options(forged)))

	dir := d.Mount("m", options(server.Token))
	requireNowhere(d, server.Token, "")
	d.Unmount(dir)
	require.Empty(t, keptSecrets(d, "shop/data"))
	d.Fails("Denied", "rm", "shop/data", "-o", "json") // with no token, which is not "not found"
	harness.NewNamedDriver(t, "tls", portworxPool(t)).Text("rm", "shop/data")
}

func TestOpenstorageStopsInMidOperation(t *testing.T) {
	server, d := servers.GetOpenstorage(t), harness.NewNamedDriver(t, "outage", portworxPool(t))
	dir := d.Path("m")
	// The change is made, and its answer is lost. The call is then repeated.
	interrupt := func(change string, args ...string) {
		t.Helper()
		server.DieAfter(t, change)
		d.Fails("Unavailable", args...)
		server.Daemon.AwaitExit()
		d.Fails("Unavailable", "delete", named("absent"))
		server.Start(t)
		d.OK(args...)
	}
	interrupt("create", "provision", named("data", "size", "1Gi"))
	d.Seed()
	for _, changes := range [][2]string{{"attach", "unmount"}, {"mount", "detach"}} {
		interrupt(changes[0], "mount", dir, named("data"))
		require.Equal(t, "precious", d.Read(dir))
		interrupt(changes[1], "unmount", dir)
		d.RequireNoLeftovers()
		require.Empty(t, sandbox.LoopDevices("/openstorage"))
	}
	server.Daemon.Signal(t, unix.SIGSTOP)
	impatient(d).Fails("Unavailable", "mount", dir, named("data"))
	server.Daemon.Signal(t, unix.SIGCONT)
	d.RequireSeed()
	interrupt("delete", "delete", named("data"))
	require.Equal(t, "[]", server.Volumes(t))
}
