package csi

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/driver/engine"
	"stowage/driver/flex"
)

// Any name gets a handle that fits the specification and is out of a pod's reach. No handle reaches an
// inline volume or a snapshot, and no attribute changes which volume a handle means.
func FuzzHandles(f *testing.F) {
	f.Add("pvc-7c1f0a52", "mode", "0700")
	f.Add("existing:pool/image", "Existing", "other")
	f.Add("shop/state", "kubernetes.io/pvOrVolumeName", "other")
	f.Add("snapshot:"+strings.Repeat("a", 120), "NAME", "other")
	s := &Server{pool: flex.Pool{Name: strings.Repeat("p", 55)}}
	f.Fuzz(func(t *testing.T, text, key, value string) {
		made := s.newVolumeID(text)
		require.NoError(t, checkVolumeID(made))
		require.NoError(t, checkSnapshotID(s.newSnapshotID(text)))
		require.True(t, engine.IsPV(made) && len(made) <= maxIDLength && s.optionsFor(made, nil)["existing"] == "", made)
		require.NotEqual(t, made, s.newVolumeID(text+"x"))

		if checkVolumeID(text) != nil {
			return
		}
		plain, o := s.optionsFor(text, nil), s.optionsFor(text, nil)
		require.NoError(t, engine.CheckName(o[flex.NameKey]))
		if o.addSettings(map[string]string{key: value}) != nil {
			return
		}
		for key, value := range o {
			if strings.HasPrefix(key, "kubernetes.io/") || strings.EqualFold(key, "name") || strings.ToLower(key) == "existing" && len(key) == len("existing") {
				require.Equal(t, plain[key], value, key)
			}
		}
	})
}
