package flex

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyADashInPlaceOfJSONReadsStandardInput(t *testing.T) {
	for line, want := range map[string]string{
		"mount - -":  "- input",
		"attach - -": "input -",
		"mount - {}": "- {}",
		"mount -":    "-",
		"unmount -":  "-",
		"unknown -":  "-",
	} {
		words := strings.Fields(line)
		args, err := withInput(words[0], words[1:], strings.NewReader("input"))
		require.NoError(t, err)
		require.Equal(t, want, strings.Join(args, " "), line)
	}
	_, err := withInput("provision", []string{"-"}, strings.NewReader(strings.Repeat(" ", int(maxInput)+1)))
	require.ErrorContains(t, err, "limit of 2Mi")
}
