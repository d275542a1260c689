package archive

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A live volume may change between the writing of its supplement and restic's reading of its files.
func TestASupplementThatIsOutOfDateChangesNoContent(t *testing.T) {
	dir, since := t.TempDir(), time.Now()
	at := func(name string) string { return filepath.Join(dir, name) }
	for _, name := range []string{"filled", "shrunk", "grown"} {
		require.NoError(t, os.WriteFile(at(name), []byte("start"), 0o600))
	}
	require.NoError(t, os.Truncate(at("filled"), 3<<20))
	require.NoError(t, os.Truncate(at("shrunk"), 3<<20))
	require.NoError(t, os.Symlink("one", at("link")))
	for _, name := range []string{"replaced", "removed"} {
		require.NoError(t, os.Link(at("link"), at(name)))
	}
	var supplement bytes.Buffer
	_, err := WriteSupplement(t.Context(), dir, &supplement, Options{})
	require.NoError(t, err)

	want := map[string][]byte{"filled": make([]byte, 3<<20), "shrunk": {}}
	want["filled"][2<<20] = 1
	for name, content := range want {
		require.NoError(t, os.WriteFile(at(name), content, 0o600))
	}
	require.NoError(t, os.Truncate(at("grown"), 64<<20))
	require.NoError(t, os.Remove(at("removed")))
	require.NoError(t, os.Remove(at("replaced")))
	require.NoError(t, os.Symlink("two", at("replaced")))

	require.NoError(t, ApplySupplement(t.Context(), dir, &supplement, since, Options{}))
	for name, content := range want {
		got, err := os.ReadFile(at(name))
		require.NoError(t, err)
		require.True(t, bytes.Equal(content, got), name)
	}
	target, err := os.Readlink(at("replaced"))
	require.NoError(t, err)
	require.Equal(t, "two", target)
	totals, err := MeasureDir(t.Context(), dir)
	require.NoError(t, err)
	require.Less(t, totals.Bytes, int64(4<<20), "the new hole is not filled")
}
