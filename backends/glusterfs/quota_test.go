package glusterfs

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/tests/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m, sandbox.Options{}) }

// A real brick is only seldom this slow, so a local directory stands in for one.
func TestLimitWaitsForTheUsageOfANewDirectory(t *testing.T) {
	dir := sandbox.Dir(t)
	marked := make(chan error, 1)
	time.AfterFunc(100*time.Millisecond, func() { marked <- unix.Setxattr(dir, usageAttribute, make([]byte, 24), 0) })

	fs := filesystem{backends.Config{Settings: map[string]string{"quota": "true"}}}
	require.NoError(t, fs.Limit(dir, backends.MiB))
	require.NoError(t, <-marked)
}
