package example_test

import (
	"testing"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/backends/internal/example"
	"stowage/tests/sandbox"
)

// TestMain moves the tests into private namespaces, so that their mounts cannot outlive them.
func TestMain(m *testing.M) { sandbox.Main(m, sandbox.Options{}) }

func TestConformance(t *testing.T) {
	backendtest.Run(t, backendtest.Subject{Kind: new(example.Kind()), Pool: "name: test\nbackend: example", Size: 16 * backends.MiB})
}
