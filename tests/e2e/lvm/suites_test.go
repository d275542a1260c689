//go:build e2e && soak

package lvm

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/backendtest"
	"stowage/tests/internal/harness"
	"stowage/tests/internal/kills"
)

// onBothPools gives each a guest of its own.
func onBothPools(t *testing.T, test func(t *testing.T, poolText string), env ...string) {
	for name, poolText := range pools {
		t.Run(name, func(t *testing.T) {
			if !ranInGuest(t, env...) {
				test(t, poolText)
			}
		})
	}
}

func TestConformance(t *testing.T) {
	onBothPools(t, func(t *testing.T, poolText string) {
		backendtest.Run(t, backendtest.Subject{Pool: "name: test\n" + poolText, Size: 16 * backends.MiB})
	})
}

// sampleSteps keeps even a soak to a sample of each call's steps. All of them would take the guest a day.
const sampleSteps = "STOWAGE_TEST_SOAK="

func TestKills(t *testing.T) {
	onBothPools(t, func(t *testing.T, poolText string) { kills.Run(t, subject(poolText)) }, sampleSteps)
}

func TestToolFaults(t *testing.T) {
	onBothPools(t, func(t *testing.T, poolText string) { kills.Inject(t, subject(poolText)) }, sampleSteps)
}

func subject(poolText string) kills.Subject {
	return kills.Subject{
		Pool: poolText, Has: []kills.Ability{kills.Devices, kills.Copies}, Tools: []string{"lvm", "mkfs.ext4"}, Sample: math.MaxInt,
		RequireTidy: func(d harness.Driver) {
			require.Equal(d.T, []string{logicalVolume(d, "data")}, logicalVolumes(d))
			require.NotContains(d.T, shell(d, "cat /sys/block/dm-*/dm/suspended"), "1")
		},
	}
}
