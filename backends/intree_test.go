package backends

import (
	"testing"

	"github.com/stretchr/testify/require"
)

var inTreeTable = Options{
	SameAs("servers", "servers"),
	{Name: "servers", Scope: PoolScope, List: true},
	{Name: "mapper", Scope: PoolScope, Parse: OneOf("kernel", "nbd")},
	{Name: "keyFile", Scope: PoolScope},
	{Name: "tokenFile", Scope: PoolScope},
	SameAs("mounter", "mapper"),
	ReplacedBy("secretName", "keyFile"),
	ReplacedBy("token", "tokenFile"),
	Ignored("prefix", "names are Stowage's"),
	Refused("stripes", "there are none; use replicas", "none"),
}

func TestInTreeParameters(t *testing.T) {
	settings := Values{"servers": "a,b", "mapper": "nbd", "keyFile": "key"}
	for _, c := range []struct{ key, value, refusal string }{
		{"servers", "c, b", ""},
		{"SERVERS", "c,d", `asks for "c,d", but the setting servers in pool.yaml is "a,b"`},
		{"mounter", "NBD", ""},
		{"mounter", "kernel", "the setting mapper"},
		{"mounter", "nonsense", "the setting mapper"},
		{"secretname", "any", ""},
		{"token", "s3cret", "token: the setting tokenFile takes its place; add that to pool.yaml"},
		{"prefix", "any", ""},
		{"stripes", "None", ""},
		{"stripes", "2", "stripes: there are none; use replicas"},
	} {
		row, found := inTreeTable.FindInTree(c.key)
		require.True(t, found, c.key)
		if err := inTreeTable.CheckInTree(row, c.value, settings); c.refusal == "" {
			require.NoError(t, err, c)
		} else {
			require.ErrorIs(t, err, ErrInvalid, c)
			require.ErrorContains(t, err, c.refusal)
			require.NotContains(t, err.Error(), "s3cret")
		}
	}
}

func TestAnInTreeParameterIsNoSetting(t *testing.T) {
	setting, err := inTreeTable.Find("servers")
	require.NoError(t, err)
	require.Equal(t, PoolScope, setting.Scope)
	_, err = inTreeTable.Find("mounter")
	require.ErrorContains(t, err, "the setting mapper")
}
