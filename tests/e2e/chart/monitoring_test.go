//go:build e2e

package chart

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/install"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

func promtool(t *testing.T, args ...string) string {
	program := harness.Tool("prometheus/usr/bin/promtool")
	sandbox.Need(t, program)
	return harness.Run(t, append([]string{program}, args...)...)
}

func TestAlertsFireWhenTheyShould(t *testing.T) {
	promtool(t, "check", "rules", chartDir+"/alerts.yaml")
	promtool(t, "test", "rules", "testdata/alerts.yaml")
}

func TestThePrometheusRuleHasTheAlertsThatAreTestedAndDocumented(t *testing.T) {
	spec := both(t, nil, "prometheusRule: {enabled: true}", "--prometheus-rule")["PrometheusRule/stowage"]["spec"]
	require.YAMLEq(t, install.Alerts, toYAML(t, spec))
	for _, file := range []string{"testdata/alerts.yaml", "../../../docs/monitoring.md"} {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		for _, rule := range field[[]any](t, field[[]any](t, spec, "groups")[0], "rules") {
			require.Contains(t, string(text), field[string](t, rule, "alert"), file)
		}
	}
}

// The operator passes the relabelings to Prometheus, under other names. Here Prometheus applies them to targets
// such as it discovers, and scrapes nothing.
func TestThePodMonitorFindsAgentsWithOrWithoutADeclaredPort(t *testing.T) {
	monitor := both(t, []string{sharedPool}, "podMonitor: {enabled: true}", "--pod-monitor")["PodMonitor/stowage"]
	endpoint := field[[]any](t, monitor, "spec", "podMetricsEndpoints")[0]
	require.NotContains(t, endpoint, "port", "the operator would drop pods that do not declare it")
	type relabeling struct {
		Action, Regex, TargetLabel, Replacement string
		SourceLabels                            []string
	}
	var rules []map[string]any
	for _, r := range decode[[]relabeling](t, field[any](t, endpoint, "relabelings")) {
		rule := map[string]any{"source_labels": r.SourceLabels}
		for key, value := range map[string]string{"action": r.Action, "regex": r.Regex, "target_label": r.TargetLabel, "replacement": r.Replacement} {
			if value != "" {
				rule[key] = value
			}
		}
		rules = append(rules, rule)
	}
	target := func(node, container, ip, address string) map[string]any {
		return map[string]any{"targets": []string{address}, "labels": map[string]string{
			"__meta_kubernetes_pod_node_name": node, "__meta_kubernetes_pod_container_name": container, "__meta_kubernetes_pod_ip": ip,
		}}
	}
	config := toYAML(t, map[string]any{"scrape_configs": []any{map[string]any{"job_name": "a", "relabel_configs": rules, "static_configs": []any{
		target("declared", "stowage", "192.0.2.1", "192.0.2.1:29808"),
		target("ipv4", "stowage", "192.0.2.2", "192.0.2.2"),
		target("ipv6", "stowage", "2001:db8::3", "2001:db8::3"),
		target("sidecar", "proxy", "192.0.2.4", "192.0.2.4:80"),
	}}}})
	var targets []struct{ Labels map[string]string }
	require.NoError(t, json.Unmarshal([]byte(promtool(t, "check", "service-discovery", "--timeout=2s", write(t, config), "a")), &targets))
	addresses := map[string]string{}
	for _, found := range targets {
		if len(found.Labels) > 0 {
			addresses[found.Labels["node"]] = found.Labels["__address__"]
		}
	}
	require.Equal(t, map[string]string{"declared": "192.0.2.1:29808", "ipv4": "192.0.2.2:29808", "ipv6": "[2001:db8::3]:29808"}, addresses)
}
