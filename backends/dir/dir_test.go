package dir_test

import (
	"testing"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/tests/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m, sandbox.Options{}) }

func TestConformance(t *testing.T) {
	backendtest.Run(t, backendtest.Subject{Pool: "name: test\nbackend: dir", Size: 16 * backends.MiB})
}
