package flex

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"stowage/backends"
)

// StandardInput takes the place of a verb's JSON, and has the driver read that from there.
// Any process on the node can read a call's arguments, and so the secrets in them.
const StandardInput = "-"

// maxInput has room for the largest Secret, in base64.
const maxInput = 2 * backends.MiB

// withInput returns the arguments with their JSON in place.
func withInput(verb string, args []string, input io.Reader) ([]string, error) {
	v, _ := findVerb(verb) // an unknown one has no arguments
	i := slices.Index(strings.Fields(v.Args), "JSON")
	if i < 0 || i >= len(args) || args[i] != StandardInput {
		return args, nil
	}
	text, err := io.ReadAll(io.LimitReader(input, maxInput+1))
	if err != nil {
		return nil, fmt.Errorf("reading the options from standard input: %w", err)
	}
	if int64(len(text)) > maxInput {
		return nil, fmt.Errorf("the options on standard input are longer than the limit of %s", backends.FormatSize(maxInput))
	}
	return slices.Replace(slices.Clone(args), i, i+1, string(text)), nil
}
