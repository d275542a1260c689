package flex

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"stowage/backends"
)

// StandardInput takes the place of a verb's JSON, and makes the driver read the JSON from standard input. That keeps
// secrets out of the arguments, which any process on the node can read.
const StandardInput = "-"

// maxInput has room for the largest Secret, in base64.
const maxInput = 2 * backends.MiB

// withInput replaces StandardInput in a verb's arguments with the JSON from input.
func withInput(verb string, args []string, input io.Reader) ([]string, error) {
	v, _ := findVerb(verb) // an unknown verb has no Args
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
