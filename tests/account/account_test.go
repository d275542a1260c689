//go:build account

// Package account runs the conformance suite against storage of the caller's own.
// Unlike the other tests it has the machine's network, and what it makes may cost money.
package account

import (
	"flag"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/backendtest"
)

var poolFile = flag.String("pool", "", "a pool.yaml whose files have absolute paths")

func TestConformance(t *testing.T) {
	text, err := os.ReadFile(*poolFile)
	require.NoError(t, err, "give POOL=FILE")
	backendtest.Run(t, backendtest.Subject{Pool: string(text), Size: 10 * backends.GiB})
}
