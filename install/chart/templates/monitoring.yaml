{{- if (.Values.podMonitor).enabled }}
{{- $port := int .Values.port }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "stowage.metadata" (dict "root" . "name" "stowage" "labels" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: stowage}
  # On the node's network the pod declares no port, so the address is made from its IP.
  podMetricsEndpoints:
    - path: /metrics
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: stowage}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "${1}:{{ $port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[${1}]:{{ $port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if (.Values.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "stowage.metadata" (dict "root" . "name" "stowage" "labels" .Values.prometheusRule.labels) }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
