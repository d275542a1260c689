//go:build e2e

// Package sharedfs tests the backends on shared filesystems against real servers and clients.
package sharedfs

import (
	"testing"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func TestMain(m *testing.M) {
	sandbox.Main(m, sandbox.Options{Prepare: harness.Build("../../..", "build", "test-programs"), Cgroups: true})
}
