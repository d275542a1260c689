//go:build e2e && soak

package storage

import (
	"testing"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/tests/internal/kills"
)

func TestRBDConformance(t *testing.T) {
	t.Parallel()
	backendtest.Run(t, backendtest.Subject{Pool: "name: test\n" + cephPool(t), Size: 16 * backends.MiB})
}

func TestToolFaultsAtEveryStepOnCeph(t *testing.T) {
	t.Parallel()
	kills.Inject(t, cephSubject(t))
}
