//go:build !lite

package portworx

import (
	"encoding/json"
	"maps"
	"testing"

	"github.com/libopenstorage/openstorage/api/spec"
	"github.com/stretchr/testify/require"
)

// values has some that each parameter takes, and some that it refuses.
var values = []string{
	"true", "false", "0", "1", "2", "3", "64", "1000", "4k", "auto", "ext4", "xfs", "low", "medium", "high",
	"sequential", "random", "db", "DB_remote", "cms", "sync_shared", "none", "on_mount", "on_next_mount", "scan_only", "scan_repair",
	"ClusterIP", "nodePort", "LoadBalancer", "normal", "aggressive", "pxd", "nfs", "iscsi", "custom", "pure_block", "pure_file",
	"a,b;c", ";", "a=1,,b,c=x=y", "a=1,a=2",
}

func requireSameAsOpenstorage(t *testing.T, given map[string]string) (isValid bool) {
	t.Helper()
	want, wantLocator, _, wantErr := spec.NewSpecHandler().SpecFromOpts(given)
	got, labels, err := parseSpec(given)
	require.Equal(t, wantErr != nil, err != nil, "%v: theirs is %v, and ours %v", given, wantErr, err)
	if err != nil {
		return false
	}
	wantJSON, err := json.Marshal(want)
	require.NoError(t, err)
	gotJSON, err := json.Marshal(got)
	require.NoError(t, err)
	require.JSONEq(t, string(wantJSON), string(gotJSON), given)
	require.Equal(t, wantLocator.VolumeLabels, labels, given)
	return true
}

func TestEveryParameterMeansWhatItDoesToOpenstorage(t *testing.T) {
	requireSameAsOpenstorage(t, map[string]string{})
	together := map[string]string{}
	for _, option := range specOptions() {
		for _, value := range values {
			var err error
			if option.Parse != nil {
				value, err = option.Parse(value)
			}
			if given := map[string]string{option.Name: value}; err == nil && requireSameAsOpenstorage(t, given) {
				maps.Copy(together, given)
			}
		}
		require.Contains(t, together, option.Name, "it takes none of the values")
	}
	// Where two parameters set one thing, openstorage takes either, at random.
	for _, name := range []string{"priority_io", "rack", "secure"} {
		delete(together, name)
	}
	require.True(t, requireSameAsOpenstorage(t, together))
	requireSameAsOpenstorage(t, map[string]string{"nodiscard": "true", "auto_fstrim": "false"})
}
