package kernel

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestShutdownIsRefusedOnANodeThatIsRunning(t *testing.T) {
	d := newDriver(t, imagePool)
	d.Seed()
	dir := d.Mount("m", named("data"))
	require.Contains(t, d.Fails("Conflict", "shutdown", "-ojson"), "not shutting down")
	require.Equal(t, "precious", d.Read(dir))
	d.Unmount(dir)
}
