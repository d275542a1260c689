package cluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

// Node is a simulated node, with its own processes, network, mounts, /run, /var/lib and /var/log. It shares the host's
// kernel and installed programs.
type Node struct {
	Name    string
	IP      string
	Kubelet *harness.Daemon

	cluster *Cluster
	number  int
	init    *harness.Daemon
	pid     string
}

// bootScript is the node's process 1. The kubelet insists on some settings of
// the whole machine, so it is shown files that have them.
const bootScript = `set -e
mount -t tmpfs tmpfs /run
mount --bind "$1/lib" /var/lib
mount --bind "$1/log" /var/log
for pair in vm/overcommit_memory:1 vm/panic_on_oom:0 kernel/panic:10 kernel/panic_on_oops:1 \
	kernel/keys/root_maxkeys:1000000 kernel/keys/root_maxbytes:25000000; do
	copy=$(mktemp -p /run)
	echo "${pair#*:}" >"$copy"
	mount --bind "$copy" "/proc/sys/${pair%:*}"
done
mount --make-rshared /
hostname "$(basename "$1")"
touch "$1/booted"
while :; do sleep 1d & wait; done
`

const containerdConfig = `version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
disable_apparmor = true
restrict_oom_score_adj = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = %q }
`

const podNetwork = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.20%d.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}`

// Eviction and image collection are off, so that a full disk fails no test.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
volumePluginDir: ` + PluginDir + `
staticPodPath: /var/lib/kubelet/static
volumeStatsAggPeriod: 2s
syncFrequency: 5s
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: %s
makeIPTablesUtilChains: false
evictionHard: {memory.available: "0%%"}
imageGCHighThresholdPercent: 100
clusterDNS: [10.96.0.10]
resolvConf: ""
`

func newNode(t testing.TB, c *Cluster, number int) *Node {
	n := &Node{Name: fmt.Sprint("node", number), IP: fmt.Sprintf("10.200.%d.2", number), cluster: c, number: number}
	for _, dir := range []string{"lib/kubelet/static", "log"} {
		require.NoError(t, os.MkdirAll(n.file(dir), 0o755))
	}
	oomScore, err := os.ReadFile("/proc/self/oom_score_adj")
	require.NoError(t, err)
	c.write(t, n.Name+"/kubelet.yaml", fmt.Sprintf(kubeletConfig, strings.TrimSpace(string(oomScore))))
	c.write(t, n.Name+"/containerd.toml", fmt.Sprintf(containerdConfig, Image, n.file("cni")))
	c.write(t, n.Name+"/cni/pods.conflist", fmt.Sprintf(podNetwork, number))
	n.init = &harness.Daemon{
		Argv: []string{"unshare", "--mount", "--uts", "--net", "--pid", "--fork", "--mount-proc", "bash", "-c", bootScript, "init", n.file("")},
		Log:  harness.LogFile(n.Name + "-init"), Wrapped: true,
	}
	return n
}

func (n *Node) file(name string) string { return n.cluster.path(filepath.Join(n.Name, name)) }

func (n *Node) powerOn(t testing.TB) {
	n.init.Start(t)
	harness.Await(t, func() error { return os.Remove(n.file("booted")) })
	n.pid = strconv.Itoa(n.init.Pid(t))

	gateway := fmt.Sprintf("10.200.%d.1", n.number)
	harness.Run(t, "sh", "-ec", fmt.Sprintf(`ip link add %[1]s type veth peer name eth0 netns %[2]s
		ip address add %[3]s/24 dev %[1]s; ip link set %[1]s up; ip route add 10.20%[4]d.0.0/24 via %[5]s`, n.Name, n.pid, gateway, n.number, n.IP))
	n.Shell(t, fmt.Sprintf("ip link set lo up; ip link set eth0 up; ip address add %s/24 dev eth0; ip route add default via %s", n.IP, gateway))
	n.Daemon(t, "containerd", "--config="+n.file("containerd.toml"))
	harness.Await(t, func() error { _, err := n.Try("ctr version"); return err })
}

func (n *Node) startKubelet(t testing.TB) {
	n.Kubelet = n.Daemon(t, program("kubelet"), "--config="+n.file("kubelet.yaml"), "--kubeconfig="+n.cluster.path(n.Name+".conf"), "--node-ip="+n.IP, "-v=2")
}

// PowerOff ends every process and mount of the node at once.
func (n *Node) PowerOff(t testing.TB) {
	t.Helper()
	harness.Run(t, "ip", "link", "delete", n.Name)
	n.init.Kill(t)
}

// Boot starts a node that was powered off. It does not wait for the API.
func (n *Node) Boot(t testing.TB) {
	t.Helper()
	n.powerOn(t)
	n.startKubelet(t)
}

// AwaitReady returns once pods can be scheduled to the node.
func (n *Node) AwaitReady(t testing.TB) {
	t.Helper()
	harness.Await(t, func() error {
		if _, err := n.cluster.Try("", "get", "--raw=/api/v1/nodes/"+n.Name+"/proxy/healthz"); err != nil {
			return err
		}
		state, err := n.cluster.Try("", "get", "node", n.Name, `-o=jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}`)
		if state != "True" {
			return errors.Join(fmt.Errorf("%s is not ready: %s", n.Name, state), err)
		}
		return nil
	})
}

// Enter returns the command prefix that runs a program on the node.
func (n *Node) Enter() []string {
	return []string{"nsenter", "--target=" + n.pid, "--mount", "--uts", "--net", "--pid", "--"}
}

// Path returns the path at which the test can reach a file on the node.
func (n *Node) Path(path string) string { return filepath.Join("/proc", n.pid, "root", path) }

// Daemon starts a server on the node.
func (n *Node) Daemon(t testing.TB, argv ...string) *harness.Daemon {
	t.Helper()
	log := harness.LogFile(n.Name + "-" + filepath.Base(argv[0]))
	return (&harness.Daemon{Argv: slices.Concat(n.Enter(), argv), Log: log, Wrapped: true}).Start(t)
}

// Try runs a shell script on the node.
func (n *Node) Try(script string) (string, error) {
	return harness.Try(exec.Command("nsenter", append(n.Enter()[1:], "sh", "-ec", script)...))
}

// Shell requires a script to succeed on the node, and returns its output.
func (n *Node) Shell(t testing.TB, script string) string {
	t.Helper()
	output, err := n.Try(script)
	require.NoError(t, err)
	return output
}

// Import loads an image's archive into the node's containerd.
func (n *Node) Import(t testing.TB, archive string) {
	t.Helper()
	n.Shell(t, "ctr --namespace k8s.io images import "+archive)
}

// Driver returns the installed driver of a pool, as the kubelet runs it.
func (n *Node) Driver(t testing.TB, pool string) harness.Driver {
	return harness.Driver{T: t, Dir: "/", Argv: append(n.Enter(), PluginDir+"/stowage~"+pool+"/"+pool)}
}

// Install installs a pool with the driver's own installer, which has to find the kubelet.
func (n *Node) Install(t testing.TB, name, poolText string) harness.Driver {
	t.Helper()
	file := n.cluster.write(t, n.Name+"/"+name+".yaml", "name: "+name+"\n"+poolText)
	require.Contains(t, n.Shell(t, harness.Program("stowage")+" --pool "+file+" install"), "sets volumePluginDir")
	return n.Driver(t, name)
}

// AwaitReleased waits until the pool has no mount or record left on the node.
func (n *Node) AwaitReleased(t testing.TB, pool string) {
	t.Helper()
	harness.Await(t, func() error {
		left, _ := n.Try(fmt.Sprintf(`grep -E 'stowage[~/]%[1]s/' /proc/self/mountinfo || true
			cd /var/lib/*/%[1]s/records/..; find records targets staging -mindepth 1`, pool))
		if left != "" {
			return errors.New("left on " + n.Name + ": " + left)
		}
		return nil
	})
}
