package all_test

import (
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/all"
)

// A setting that any backend accepts stays the same when it is read again. An item of a list, such as a mount option,
// never becomes two, and no address or path that goes to a tool or to the kernel has a control character.
func FuzzSettings(f *testing.F) {
	for _, seed := range []string{"vers=4.1", "[fd00::1]", `\\files\team\a b`, "smb://files/", "/srv//kube/./", "mon1:6789", "host:", "vg-0", "https://api:8443/v1", `CORP\ann`, "10%", "Yes"} {
		f.Add(seed)
	}
	kinds := all.Kinds()
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.TrimSpace(text) // as in a pool's file
		for _, kind := range kinds {
			for _, option := range kind.Options {
				if option.Scope != backends.PoolScope || option.Parse == nil {
					continue
				}
				value, err := option.Check(text)
				if err != nil {
					continue
				}
				subject := kind.Name + "'s " + option.Name
				again, err := option.Check(value)
				require.NoError(t, err, subject)
				require.Equal(t, value, again, subject)
				require.False(t, option.List && strings.Contains(value, ","), subject)
				isForAPI := kind.AttachesRemotely || strings.HasPrefix(value, "http")
				require.False(t, option.Locates && !isForAPI && strings.ContainsFunc(value, unicode.IsControl), subject)
			}
		}
	})
}
