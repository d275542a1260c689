{{- define "stowage.namespace" -}}
{{ .Values.namespace | default (ternary "stowage" .Release.Namespace (eq .Release.Namespace "default")) }}
{{- end }}

{{/* The metadata of an object in Stowage's namespace, given the root, the name and any further labels. */}}
{{- define "stowage.metadata" -}}
metadata:
  name: {{ .name }}
  namespace: {{ include "stowage.namespace" .root | toJson }}
  labels: {{ merge (dict "app.kubernetes.io/name" "stowage") (.labels | default dict) | toJson }}
{{- end }}

{{/* The facts that the templates derive from the pools and their backends, as JSON. */}}
{{- define "stowage.pools" }}
{{- $backends := .Files.Get "backends.yaml" | fromYaml }}
{{- $pools := list }}
{{- $shared := list }}
{{- $attaching := list }}
{{- $hasCSI := false }}
{{- $hasCSIAttaching := false }}
{{- range .Values.pools }}
  {{- $backend := get $backends (lower .backend) | default dict }}
  {{- $class := print "stowage-" .name }}
  {{- $binding := ternary "WaitForFirstConsumer" "Immediate" (not (empty (or $backend.nodeLocal $backend.zoned))) }}
  {{- $attaches := eq (.attach | default (first ($backend.attach | default (list "node"))) | lower) "controller" }}
  {{- $pools = append $pools (dict "name" .name "class" $class "nodeLocal" $backend.nodeLocal "binding" $binding "grows" (not $backend.fixedSize) "attaches" $attaches "csi" .csi) }}
  {{- if .csi }}
    {{- $hasCSI = true }}
    {{- $hasCSIAttaching = or $hasCSIAttaching $attaches }}
  {{- end }}
  {{- if not $backend.nodeLocal }}
    {{- $shared = append $shared $class }}
  {{- end }}
  {{- if $attaches }}
    {{- $attaching = append $attaching (print "stowage/" .name) }}
  {{- end }}
{{- end }}
{{- dict "all" $pools "shared" $shared "attaching" $attaching "hasCSI" $hasCSI "hasCSIAttaching" $hasCSIAttaching | toJson }}
{{- end }}

{{/* Formats a string or a number as text. Helm would otherwise print 1073741824 as 1.073741824e+09. */}}
{{- define "stowage.text" }}{{ toJson . | trimAll "\"" }}{{ end }}

{{/* An amount of a resource as a plain number, for comparing. */}}
{{- define "stowage.number" }}
{{- $text := include "stowage.text" . }}
{{- $unit := regexFind "[A-Za-z]*$" $text }}
{{- $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (trimSuffix $unit $text) (get $units $unit) }}
{{- end }}
