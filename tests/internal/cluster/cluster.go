// Package cluster runs real Kubernetes inside a test's sandbox: etcd, the
// control plane, and two nodes with containerd and a kubelet each.
package cluster

import (
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// PluginDir is where each node's kubelet looks for drivers.
const PluginDir = "/var/lib/kubelet/volumeplugins"

// Cluster is shared by a package's tests. Those that disturb it do not run in parallel.
type Cluster struct {
	Nodes      [2]*Node
	Kubeconfig string

	dir          string
	controlPlane []*harness.Daemon // the API server first

	startingSnapshots sync.Once
}

var (
	shared   *Cluster
	starting sync.Once
)

// Get returns the cluster, which the first call starts.
func Get(t testing.TB) *Cluster {
	t.Helper()
	sandbox.Need(t, program("kubelet"), "etcd", "containerd", "busybox", "openssl")
	starting.Do(func() { shared = start(t) })
	require.NotNil(t, shared, "the cluster did not start")
	return shared
}

func program(name string) string {
	return harness.Tool("kubernetes/bin/" + name)
}

func (c *Cluster) path(name string) string { return filepath.Join(c.dir, name) }

func (c *Cluster) write(t testing.TB, name, text string) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(c.path(name)), 0o755))
	require.NoError(t, os.WriteFile(c.path(name), []byte(text), 0o600))
	return c.path(name)
}

func (c *Cluster) daemon(t testing.TB, argv ...string) *harness.Daemon {
	return (&harness.Daemon{Argv: argv, Log: harness.LogFile(filepath.Base(argv[0]))}).Start(t)
}

func start(t testing.TB) *Cluster {
	c := &Cluster{dir: sandbox.Dir(t)}
	harness.AddHostIP(t)
	require.NoError(t, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	key, certificate := c.path("api.key"), c.path("api.crt")
	harness.Run(t, "openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=api",
		"-addext", "subjectAltName=IP:"+harness.HostIP, "-keyout", key, "-out", certificate)
	var tokens string
	for name, identity := range map[string]string{
		"admin": "admin,admin,system:masters",
		"node1": "system:node:node1,node1,system:nodes",
		"node2": "system:node:node2,node2,system:nodes",
	} {
		token := rand.Text()
		tokens += token + "," + identity + "\n"
		c.write(t, name+".conf", fmt.Sprintf(kubeconfig, harness.HostIP, certificate, token))
	}
	c.Kubeconfig = c.path("admin.conf")

	c.daemon(t, "etcd", "--data-dir=/run/etcd")
	apiServer := c.daemon(t, program("kube-apiserver"),
		"--etcd-servers=http://127.0.0.1:2379", "--secure-port=443", "--advertise-address=10.200.1.1",
		"--service-cluster-ip-range="+harness.HostIP+"/24", "--kubelet-preferred-address-types=InternalIP",
		"--tls-cert-file="+certificate, "--tls-private-key-file="+key, "--token-auth-file="+c.write(t, "tokens.csv", tokens),
		"--service-account-issuer=https://"+harness.HostIP, "--service-account-key-file="+key, "--service-account-signing-key-file="+key,
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction", "--allow-privileged")
	writeBusybox(t, c.path("busybox.tar"))
	for i := range c.Nodes {
		c.Nodes[i] = newNode(t, c, i+1)
		c.Nodes[i].powerOn(t)
		c.Nodes[i].Import(t, c.path("busybox.tar"))
	}
	c.awaitAPI(t)

	client := []string{"--kubeconfig=" + c.Kubeconfig, "--leader-elect=false", "--secure-port=0"}
	scheduler := c.daemon(t, append([]string{program("kube-scheduler")}, client...)...)
	// On a node, as kubeadm has it, where it finds the drivers that attach.
	controllers := c.Nodes[0].Daemon(t, append([]string{program("kube-controller-manager"), "--root-ca-file=" + certificate, "--flex-volume-plugin-dir=" + PluginDir}, client...)...)
	c.controlPlane = []*harness.Daemon{apiServer, scheduler, controllers}
	for _, n := range c.Nodes {
		n.startKubelet(t)
	}
	for _, n := range c.Nodes {
		n.AwaitReady(t)
	}
	return c
}

const kubeconfig = `apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://%s", certificate-authority: %q}}]
users: [{name: test, user: {token: %q}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
`

// KubeconfigOf returns a client configuration for a service account.
func (ns Namespace) KubeconfigOf(account string) string {
	ns.T.Helper()
	return ns.write(ns.T, account+".conf", fmt.Sprintf(kubeconfig, harness.HostIP, ns.path("api.crt"), ns.Kubectl("create", "token", account)))
}

// WithoutControlPlane stops the API server and the controllers, calls during, and starts them again.
func (c *Cluster) WithoutControlPlane(t testing.TB, during func()) {
	t.Helper()
	for _, d := range c.controlPlane {
		d.Kill(t)
	}
	during()
	// Their watches would take half a minute to come back by themselves.
	for _, n := range c.Nodes {
		n.Kubelet.Kill(t)
	}
	for _, d := range c.controlPlane {
		d.Start(t)
		c.awaitAPI(t)
	}
	for _, n := range c.Nodes {
		n.Kubelet.Start(t)
		n.AwaitReady(t)
	}
}

func (c *Cluster) awaitAPI(t testing.TB) {
	t.Helper()
	harness.Await(t, func() error { _, err := c.Try("", "get", "--raw=/readyz"); return err })
}

// Try runs kubectl as the administrator.
func (c *Cluster) Try(stdin string, args ...string) (string, error) {
	cmd := c.Command(program("kubectl"), args...)
	cmd.Stdin = strings.NewReader(stdin)
	return harness.Try(cmd)
}

// Command prepares a program to run as the administrator, with kubectl and the built programs on its PATH.
func (c *Cluster) Command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.Kubeconfig, "KUBECACHEDIR="+c.path("cache"),
		"PATH="+harness.Program("")+":"+program("")+":"+os.Getenv("PATH"))
	return cmd
}
