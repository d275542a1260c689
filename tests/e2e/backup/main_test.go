//go:build e2e

// Package backup tests backups to a real S3 server. It has a cluster of its own, since a node is lost for good.
package backup

import (
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/manual"
	"stowage/tests/sandbox"
)

const (
	s3Address = harness.HostIP + ":9000"
	keyID     = "stowage"
	secretKey = "the-stores-secret-key"
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "e2e-programs"), Cgroups: true})
}

func startS3(t *testing.T) {
	program, dir := harness.Tool("backup/bin/minio"), sandbox.Dir(t)
	sandbox.Need(t, program)
	harness.AddHostIP(t)
	// MinIO refuses writes to a disk that is nearly full, as the machine's may be.
	harness.Run(t, "mount", "-t", "tmpfs", "-o", "size=2g", "tmpfs", dir)
	(&harness.Daemon{
		Argv: []string{program, "server", "--address=" + s3Address, dir + "/data"}, Log: harness.LogFile("minio"),
		Env: []string{"HOME=" + dir, "MINIO_ROOT_USER=" + keyID, "MINIO_ROOT_PASSWORD=" + secretKey, "MINIO_UPDATE=off", "MINIO_BROWSER=off"},
	}).Start(t)
}

// example returns the manual's code block that starts so.
func example(t *testing.T, start string) string {
	block := regexp.MustCompile("```\\w+\n(" + regexp.QuoteMeta(start) + "(?s:.*?))```").FindStringSubmatch(manual.Read(t, "../../../docs/backup.md"))
	require.NotNil(t, block, start)
	return block[1]
}

// follow runs one of the manual's scripts as the administrator.
func follow(ns cluster.Namespace, script string) string {
	ns.T.Helper()
	// The nodes share a busy machine.
	shell := ns.Command("sh", "-ec", regexp.MustCompile(`(?m)^kubectl stowage [^|\n]*$`).ReplaceAllString(script, "$0 --timeout=1m"))
	shell.Dir, shell.Env = sandbox.Dir(ns.T), append(shell.Env, "KEY_ID="+keyID, "SECRET_KEY="+secretKey)
	output, err := harness.Try(shell)
	require.NoError(ns.T, err)
	return output
}

var importing sync.Once

// importImage gives the nodes an image with restic in it. They have no restic of their own.
func importImage(ns cluster.Namespace) {
	sandbox.Need(ns.T, harness.Tool("backup/bin/restic"))
	importing.Do(func() {
		image := filepath.Join(sandbox.Dir(ns.T), "stowage.tar")
		harness.Run(ns.T, harness.Program("image"), "-bin", harness.Program(""), "-restic", harness.Tool("backup/bin/restic"), "-o", image)
		for _, node := range ns.Nodes {
			node.Import(ns.T, image)
		}
	})
}

func install(ns cluster.Namespace, poolText string) {
	importImage(ns)
	poolFile := filepath.Join(sandbox.Dir(ns.T), "pool.yaml")
	require.NoError(ns.T, os.WriteFile(poolFile, []byte(poolText), 0o644))
	manifests, err := ns.Stowage("manifests", "--pool="+poolFile)
	require.NoError(ns.T, err)
	ns.System().Apply(manifests)
	ns.AwaitAgents()
}

// withSQLite is a pod that runs a script, and has the node's programs and libraries under /usr.
func withSQLite(name, node, claim, script string) string {
	return `{apiVersion: v1, kind: Pod, metadata: {name: ` + name + `}, spec: {nodeSelector: {kubernetes.io/hostname: ` + node + `}, terminationGracePeriodSeconds: 1,
  volumes: [{name: data, ` + cluster.Claimed(claim) + `}, {name: usr, hostPath: {path: /usr}}, {name: lib, hostPath: {path: /lib}}, {name: lib64, hostPath: {path: /lib64}}],
  containers: [{name: main, image: ` + cluster.Image + `, command: [sh, -ec, "` + script + `"], volumeMounts: [{name: data, mountPath: /data},
    {name: usr, mountPath: /usr, readOnly: true}, {name: lib, mountPath: /lib, readOnly: true}, {name: lib64, mountPath: /lib64, readOnly: true}]}]}}`
}
