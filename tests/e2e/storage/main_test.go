//go:build e2e

// Package storage tests the shared backends against real servers. Tests that
// stop a server do not run in parallel.
package storage

import (
	"encoding/base64"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/servers"
	"stowage/tests/sandbox"
)

var (
	named   = harness.Named
	fromPod = harness.FromPod
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "e2e-programs"), Cgroups: true})
}

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, subject := range map[string]func(*testing.T) backendtest.Subject{
		"glusterfs": func(t *testing.T) backendtest.Subject {
			return backendtest.Subject{Pool: servers.GetGluster(t).Pool("volume: gv0"), Size: 16 * backends.MiB}
		},
		"portworx": func(t *testing.T) backendtest.Subject {
			return backendtest.Subject{Pool: portworxPool(t), Size: backends.GiB}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := subject(t)
			s.Pool = "name: test\n" + s.Pool
			backendtest.Run(t, s)
		})
	}
}

// onNode gives a driver a hostname of its own.
func onNode(d harness.Driver, hostname string) harness.Driver {
	return d.Under("/usr/bin/unshare", "--uts", "/bin/sh", "-c", `/bin/hostname "$0" && exec "$@"`, hostname)
}

// impatient returns the driver with a deadline that a dead server soon uses up.
func impatient(d harness.Driver) harness.Driver {
	text, err := os.ReadFile(d.Path("pool.yaml"))
	require.NoError(d.T, err)
	return d.With("STOWAGE_POOL=" + d.WriteFile("impatient.yaml", string(text)+"timeout: 3s\n"))
}

func encoded(secret string) string { return base64.StdEncoding.EncodeToString([]byte(secret)) }

// requireNowhere looks for a secret in what was said, and in every file of the test's.
func requireNowhere(d harness.Driver, secret, said string) {
	d.T.Helper()
	require.NoError(d.T, filepath.WalkDir(d.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && len(sandbox.Mounts(d.T, path)) > 0 && sandbox.Mounts(d.T, path)[0] == path {
			return fs.SkipDir
		}
		if err == nil && entry.Type().IsRegular() {
			said += harness.Run(d.T, "cat", path)
		}
		return err
	}))
	require.NotContains(d.T, said, secret)
	require.NotContains(d.T, said, encoded(secret))
}

func keptSecrets(d harness.Driver, name string) []string {
	files, _ := filepath.Glob(filepath.Join("/run/stowage", backends.Key(d.PoolPath(), backends.Key(d.Pool, name))))
	return files
}
