package cephfs

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMonitorsAreSpelledAsTheKernelTakesThem(t *testing.T) {
	const given = "10.0.0.1,10.0.0.2:6790,fd00::1,[fd00::2],[fd00::3]:6790"
	for usesMsgr2, want := range map[bool]string{
		false: "10.0.0.1:6789,10.0.0.2:6790,[fd00::1]:6789,[fd00::2]:6789,[fd00::3]:6790",
		true:  "10.0.0.1:3300,10.0.0.2:6790,[fd00::1]:3300,[fd00::2]:3300,[fd00::3]:6790",
	} {
		got, err := resolveMonitors(t.Context(), given, usesMsgr2)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
}
