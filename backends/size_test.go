package backends_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/resource"
	"pgregory.net/rapid"

	"stowage/backends"
)

func TestSizesAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]int64{"1Gi": 1 << 30, "1.5Gi\n": 3 << 29, "10G": 1e10, "1e9": 1e9, "1048576": 1 << 20, "1Pi": 1 << 50} {
		got, err := backends.ParseTypedSize(text)
		require.NoError(t, err)
		require.Equal(t, want, got, text)
	}
	for text, cause := range map[string]string{
		"1GB": "write 1G (powers of 1000) or 1Gi", "1GiB": "1Gi", "1 Gi": "1Gi", "1g": "1Gi", "500m": "500Mi", "10": "10Gi",
		"": "a number and a unit", "1,5Gi": "a number and a unit", "1e999999999": "not a size", "NaN": "not a size",
		"0Gi": "more than zero", "-5": "more than zero", "2Pi": "limit", "9223372036854775808": "limit",
	} {
		_, err := backends.ParseTypedSize(text)
		require.ErrorIs(t, err, backends.ErrInvalid, text)
		require.ErrorContains(t, err, cause)
	}
}

func TestSizesAreReadAsKubernetesReadsThem(t *testing.T) {
	numbers := `[+-]?[0-9]{0,7}(\.[0-9]{0,12})?`
	suffixes := `([kKMGTPE]i?|[eE][+-]?[0-9]{0,2}|[-+.0-9_/xpeEi]{0,2})`
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringMatching(numbers+suffixes).Draw(t, "text")
		size, err := backends.ParseSize(text)
		theirs, theirErr := resource.ParseQuantity(text)
		if theirErr != nil || theirs.Sign() <= 0 || theirs.CmpInt64(backends.MaxSize) > 0 {
			require.ErrorIs(t, err, backends.ErrInvalid)
			return
		}
		require.NoError(t, err)
		require.Equal(t, theirs.Value(), size)
	})
}
