package backends_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/resource"

	"stowage/backends"
)

// A size that is accepted means what it does to Kubernetes, and is printed in a form that reads back as nearly the same.
func FuzzSize(f *testing.F) {
	for _, seed := range []string{"1Gi", "1.5Gi\n", "10G", "1e9", "+.5Ti", "1048576", "1Pi", "1 GB", "500m"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := backends.ParseSize(text)
		if err != nil {
			require.ErrorIs(t, err, backends.ErrInvalid)
			return
		}
		theirs, err := resource.ParseQuantity(strings.TrimSpace(text))
		require.NoError(t, err)
		require.Equal(t, theirs.Value(), size)
		printed, err := backends.ParseSize(backends.FormatSize(size))
		require.NoError(t, err)
		require.InEpsilon(t, size, printed, 0.05)
	})
}
