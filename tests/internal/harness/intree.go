package harness

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
)

// Class holds the parameters of a StorageClass for an in-tree plugin, and their expected result.
type Class struct {
	Parameters Options

	// Refusal is a part of the message, which names the alternative.
	Refusal string

	// Check, for a class that is not refused, asks the storage whether the volume is right.
	Check func(v Volume)
}

// RequireClasses provisions a volume of the size with each class, checks it and deletes it.
// Between them, the classes must have every parameter that the in-tree plugin documented.
func (d Driver) RequireClasses(size string, documented []string, classes ...Class) {
	d.T.Helper()
	var tried []string
	before := d.Names()
	for n, class := range classes {
		require.True(d.T, (class.Refusal == "") != (class.Check == nil), "%v needs either a Refusal or a Check", class.Parameters)
		for key := range maps.Keys(class.Parameters) {
			tried = append(tried, strings.ToLower(key))
		}
		name := fmt.Sprint("class-", n)
		options := class.Parameters.JSON("kubernetes.io/pvOrVolumeName", name, "size", size)
		if class.Refusal != "" {
			require.Contains(d.T, d.Fails("Invalid", "provision", options), class.Refusal, class.Parameters)
			continue
		}
		d.OK("provision", options)
		class.Check(d.Describe(name))
		d.OK("delete", Named(name))
	}
	require.Equal(d.T, before, d.Names(), "a refused class has left a volume")
	untried := slices.DeleteFunc(slices.Clone(documented), func(key string) bool { return slices.Contains(tried, strings.ToLower(key)) })
	require.Empty(d.T, untried, "no class has these parameters")
}
