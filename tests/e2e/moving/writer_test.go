//go:build e2e

package moving

import (
	"fmt"
	"os"
	"strings"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
)

// writerScript adds a unique line to the log in each of its volumes, and then acknowledges it in a file on
// the node. It does so once more as it stops, which is the write that a move is most likely to lose.
const writerScript = `write() { read -r line </proc/sys/kernel/random/uuid; for v in /volumes/*; do echo $line >>$v/log || exit 1; done; echo $line >>/acks/$KEY; }; ` +
	`trap "write; exit" TERM; while :; do write; sleep 0.3; done`

// writer returns a pod's template. Its acknowledgements go by key, which is a field of the pod.
func (r rig) writer(app, key, volumes string, mounts ...string) string {
	var mounted string
	for _, name := range mounts {
		mounted += fmt.Sprintf(", {name: %s, mountPath: /volumes/%[1]s}", name)
	}
	return fmt.Sprintf(`selector: {matchLabels: {app: %[1]s}}, template: {metadata: {labels: {app: %[1]s}}, spec: {%[2]s, automountServiceAccountToken: false,
  volumes: [{name: acks, hostPath: {path: /var/lib/acks/%[3]s, type: DirectoryOrCreate}}, %[4]s],
  containers: [{name: main, image: %[5]s, command: [sh, -c, '%[6]s'], env: [{name: KEY, valueFrom: {fieldRef: {fieldPath: "%[7]s"}}}],
    volumeMounts: [{name: acks, mountPath: /acks}%[8]s]}]}}`, app, cluster.PrefersFirst, r.Name, volumes, cluster.Image, writerScript, key, mounted)
}

// deployment writes to the claim of its own name.
func (r rig) deployment(name string) string {
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: %s}, spec: {%s}}`,
		name, r.writer(name, "metadata.labels['app']", "{name: data, "+cluster.Claimed(name)+"}", "data"))
}

// statefulSet is named db, and has a claim's template for each of the names. That named wal is served through CSI.
func (r rig) statefulSet(spec string, templates ...string) string {
	var claims []string
	for _, name := range templates {
		class := "stowage-fast"
		if name == "wal" {
			class += "-csi"
		}
		claims = append(claims, `{metadata: {name: `+name+`}, spec: {storageClassName: `+class+`, accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}`)
	}
	return fmt.Sprintf(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {%s, %s, volumeClaimTemplates: [%s]}}`,
		spec, r.writer("db", "metadata.name", "", templates...), strings.Join(claims, ", "))
}

func (r rig) acknowledged(key string, nodes ...*cluster.Node) (lines []string) {
	for _, node := range nodes {
		text, err := os.ReadFile(node.Path("/var/lib/acks/" + r.Name + "/" + key))
		if !os.IsNotExist(err) {
			require.NoError(r.T, err)
		}
		lines = append(lines, strings.Fields(string(text))...)
	}
	return lines
}

// awaitWrites returns once a writer has made a new one on a node.
func (r rig) awaitWrites(key string, node *cluster.Node) {
	r.T.Helper()
	before := len(r.acknowledged(key, node))
	harness.Await(r.T, func() error {
		if len(r.acknowledged(key, node)) == before {
			return fmt.Errorf("%s does not write on %s", key, node.Name)
		}
		return nil
	})
}

// requireWhole checks that the claim's volume has every acknowledged write. While
// there is no claim, that is the volume which is reserved for its name.
func (r rig) requireWhole(claim, key string) {
	r.T.Helper()
	acknowledged := r.acknowledged(key, r.Nodes[:]...)
	require.NotEmpty(r.T, acknowledged)
	pv := r.Kubectl("get", "pvc", claim, "--ignore-not-found", "-o=jsonpath={.spec.volumeName}")
	if pv == "" {
		pv = r.Kubectl("get", "pv", "--selector=!stowage/move", fmt.Sprintf("-o=jsonpath={.items[?(@.spec.claimRef.name==%q)].metadata.name}", claim))
	}
	node, d := r.driverOf(pv)
	log := node.Shell(r.T, d.Argv[len(d.Argv)-1]+" export --live "+pv+" - | tar -xO --wildcards '*log'")
	require.Subset(r.T, strings.Fields(log), acknowledged, "claim %s has lost writes", claim)
}
