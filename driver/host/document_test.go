package host_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/host"
)

func TestAnEditKeepsUnknownLabelsAndDropsClearedOnes(t *testing.T) {
	const stored = `{"version": 1, "later": [1], "labels": {"name": "data", "setup": "blank", "copied": 9007199254740993, "laterLabel": {"a": 1}}}`
	var edited string
	store := func(text string) error { edited = text; return nil }
	require.NoError(t, host.EditLabels("here", stored, func(*backends.Labels) error { return nil }, store))
	require.Empty(t, edited, "nothing has changed")

	require.NoError(t, host.EditLabels("here", stored, func(l *backends.Labels) error { l.Setup, l.Owner = backends.Ready, "shop"; return nil }, store))
	require.Equal(t, `{"labels":{"copied":9007199254740993,"laterLabel":{"a":1},"name":"data","owner":"shop"},"later":[1],"version":1}`, edited)
}

type first struct{ host.Versioned }

type second struct{ host.Versioned }

func (*second) FormatVersion() int { return 2 }

func TestEachKindOfDocumentHasItsOwnVersion(t *testing.T) {
	path := filepath.Join(t.TempDir(), "document")
	require.NoError(t, host.WriteDocument(path, new(second)))
	require.NoError(t, host.ReadDocument(path, new(second)))
	require.ErrorIs(t, host.ReadDocument(path, new(first)), backends.ErrConflict)

	require.NoError(t, host.WriteDocument(path, new(first)))
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.JSONEq(t, `{"version": 1}`, string(text))
}

// The first release would format a volume that its labels call blank, and refuses those of a later version.
func TestLabelsOfABlankBlockVolumeAreOfALaterVersion(t *testing.T) {
	blank := backends.Labels{Name: "data", FSType: backends.RawBlock, Setup: backends.Blank}
	text, err := host.EncodeLabels(blank)
	require.NoError(t, err)
	require.Contains(t, text, `"version":2`)
	decoded, err := host.DecodeLabels("here", text)
	require.NoError(t, err)
	require.Equal(t, blank, decoded)

	require.NoError(t, host.EditLabels("here", text, backends.Replace(backends.Labels{Name: "data", FSType: backends.RawBlock}), func(edited string) error {
		text = edited
		return nil
	}))
	require.Contains(t, text, `"version":1`)
}
