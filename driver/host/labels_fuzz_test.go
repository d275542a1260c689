package host_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/host"
)

// Whatever text a volume's labels are read from, an edit stores exactly the labels that it means, and keeps a newer driver's fields.
func FuzzLabels(f *testing.F) {
	f.Add(`{"version":1,"labels":{"name":"a","owner":"shop","setup":"blank","growing":true,"future":[1]},"later":{"a":null}}`)
	f.Add(`{"version":1,"labels":{"name":"a","fsType":"block","copied":12,"mounted":false}}`)
	f.Add(`{"version":2,"labels":{"name":"a","fsType":"block","setup":"blank"}}`)
	f.Add(`{"version":1,"Labels":{"name":"a","Owner":"shop"}}`)
	f.Fuzz(func(t *testing.T, text string) {
		before, err := host.DecodeLabels("the input", text)
		if err != nil {
			return
		}
		want, edited := backends.Labels{Name: before.Name + "x", Mounted: true}, ""
		require.NoError(t, host.EditLabels("the input", text, backends.Replace(want), func(text string) error {
			edited = text
			return nil
		}))
		got, err := host.DecodeLabels("the edit", edited)
		require.NoError(t, err)
		require.Equal(t, want, got, edited)

		var stored, kept map[string]json.RawMessage
		require.NoError(t, json.Unmarshal([]byte(text), &stored))
		require.NoError(t, json.Unmarshal([]byte(edited), &kept))
		require.Equal(t, stored["later"] != nil, kept["later"] != nil)
	})
}
