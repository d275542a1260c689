// Package clientoption checks the options that a pool passes on to its storage's client.
package clientoption

import (
	"fmt"
	"slices"
	"strings"

	"stowage/backends"
)

// Named returns the Parse of a list whose items are NAME or NAME=VALUE, with one of the
// names. The client's other options could lose writes, or undo those that Stowage sets.
func Named(names ...string) func(string) (string, error) {
	return func(text string) (string, error) {
		name, value, hasValue := strings.Cut(text, "=")
		if !slices.Contains(names, name) {
			return "", fmt.Errorf("%s is not one of %s", backends.Quote(name), strings.Join(names, ", "))
		}
		if !hasValue {
			return text, nil
		}
		_, err := backends.Word("-_.:|")(value)
		return text, err
	}
}
