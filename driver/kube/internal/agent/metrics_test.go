package agent

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/driver/flex"
)

func TestOnlyAThinPoolHasTheThinGauges(t *testing.T) {
	m := newMetrics()
	thinGauges := func(df string) map[string]float64 {
		s := state{selected: true}
		require.NoError(t, json.Unmarshal([]byte(df), &s.space))
		m.setPool(&flex.Pool{Name: "fast", Reach: backends.OwnNode}, s)
		families, err := m.registry.Gather()
		require.NoError(t, err)
		values := map[string]float64{}
		for _, family := range families {
			if name, isThin := strings.CutPrefix(family.GetName(), "stowage_pool_thin_"); isThin {
				values[name] = family.GetMetric()[0].GetGauge().GetValue()
			}
		}
		return values
	}
	require.Equal(t, map[string]float64{"data_used_ratio": 0.5, "metadata_used_ratio": 0.25}, thinGauges(`{"total": 100, "thinData": 0.5, "thinMetadata": 0.25}`))
	require.Empty(t, thinGauges(`{"total": 100}`))
}
