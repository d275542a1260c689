package kernel

import (
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

func TestInstallPlacesTheSmallestBuildThatServesThePool(t *testing.T) {
	t.Parallel()
	const otherVersion = `printf '#!/bin/sh\necho '\''{"version": "0.0.1", "backends": ["dir"]}'\' >stowage-lite`
	for name, c := range map[string]struct{ pool, change, want string }{
		"both builds":                     {dirPool, ":", "stowage-lite"},
		"a backend that lite lacks":       {"backend: portworx", ":", "stowage"},
		"no lite build":                   {dirPool, "rm stowage-lite", "stowage"},
		"a lite build that does not run":  {dirPool, "chmod -x stowage-lite", "stowage"},
		"a lite build of another version": {dirPool, otherVersion, "stowage"},
		"another user's lite build":       {dirPool, "chown 1234 stowage-lite", "stowage"},
		"a lite build that all can write": {dirPool, "chmod a+w stowage-lite", "stowage"},
	} {
		t.Run(name, func(t *testing.T) {
			d := newLoneDriver(t, c.pool)
			run(t, "sh", "-ec", `cd "$0"; install "$1" "$1-lite" .; `+c.change, d.Dir, harness.Program("stowage"))
			d.Argv = []string{d.Path("stowage")}
			require.Contains(t, d.Text("install", "--plugin-dir", d.Path("plugins")), "is installed")
			run(t, "cmp", d.installed().Argv[0], harness.Program(c.want))
		})
	}
}
