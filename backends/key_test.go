package backends_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"stowage/backends"
)

var dnsLabel = regexp.MustCompile(`^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$`)

// Stored volumes are found by these, so they can never change.
func TestKeysAreStable(t *testing.T) {
	for name, want := range map[string]string{
		"data":                   "data-vba4avgkhm3evb3twh7g",
		"shop/Cache_1":           "shop-cache-1-wotl5nd2enylnuzn5fmg",
		"7.x":                    "v7-x-douzl467reodcxs4ujte",
		strings.Repeat("n", 253): "nnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnn-zmuudwls5urbn2tbam7h",
	} {
		require.Equal(t, want, backends.Key("local", name))
	}
}

func checkKeys(t require.TestingT, pool, name, otherName string) {
	key := backends.Key(pool, name)
	require.Regexp(t, dnsLabel, key)
	require.True(t, backends.IsKey(key))
	require.NotEqual(t, key, backends.Key(pool+"x", name))
	require.Equal(t, name == otherName, key == backends.Key(pool, otherName))
}

func TestNamesThatLookAlikeGetValidDistinctKeys(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		prefix := rapid.OneOf(rapid.String(), rapid.StringMatching(`[a-z0-9./-]{0,300}`)).Draw(t, "prefix")
		ending := rapid.StringMatching(`[aA._/-]{0,2}`)
		checkKeys(t, "local", prefix+ending.Draw(t, "one"), prefix+ending.Draw(t, "other"))
	})
}

func TestAnOperatorRecognisesAKey(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		name := rapid.StringMatching(`[a-z][a-z0-9]{0,19}-[a-z0-9]{1,20}`).Draw(t, "name")
		require.True(t, strings.HasPrefix(backends.Key("local", name), name+"-"))
	})
}

func FuzzKey(f *testing.F) {
	f.Add("local", "data", "Data")
	f.Add("", "../\x00ſ", "")
	f.Fuzz(func(t *testing.T, pool, name, otherName string) { checkKeys(t, pool, name, otherName) })
}
