package cluster

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func TestOnlyProgressReachesTheTerminal(t *testing.T) {
	const printed = "a warning\r\n\r[## ] 1Mi of 2Mi\x1b[K\r\x1b]0;title\a\x1b[K\r\x1b[K{}\n"
	var terminal strings.Builder
	filter := &progressFilter{terminal: &terminal}
	_, err := io.Copy(filter, iotest.OneByteReader(strings.NewReader(printed)))
	require.NoError(t, err)
	require.Equal(t, "\r[## ] 1Mi of 2Mi\x1b[K\r"+`\x1b]0;title\a`+"\x1b[K\r\x1b[K", terminal.String())
	require.Equal(t, "a warning\r\n{}\n", filter.rest.String())
}
