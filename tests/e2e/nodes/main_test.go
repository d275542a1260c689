//go:build e2e && soak

// Package nodes tests the driver on emulated machines that are like people's
// nodes. `make soak-deps` installs what it needs, and `make soak-nodes` runs it.
package nodes

import (
	"testing"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "soak-programs")})
}
