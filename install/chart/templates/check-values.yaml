{{- /* Checks what values.schema.json cannot check, or cannot explain clearly. This creates no object. */}}
{{- $backends := .Files.Get "backends.yaml" | fromYaml }}
{{- $names := list }}
{{- range $pool := .Values.pools }}
  {{- if has .name $names }}
    {{- fail (printf "pools names the pool %q twice; give each pool its own name" .name) }}
  {{- end }}
  {{- $names = append $names .name }}
  {{- $backend := get $backends (lower .backend) }}
  {{- if not $backend }}
    {{- fail (printf "pool %q: the backend %q is not one of %s" .name .backend (keys $backends | sortAlpha | join ", ")) }}
  {{- end }}
  {{- if and .attach (not (has (lower .attach) $backend.attach)) }}
    {{- fail (printf "pool %q: the backend %s does not allow `attach: %s`; remove the key" .name .backend .attach) }}
  {{- end }}
  {{- $given := list }}
  {{- range $key, $value := .settings }}
    {{- if not (has (lower $key) ($backend.settings | join " " | lower | splitList " ")) }}
      {{- fail (printf "pool %q: %q is not a setting of the backend %s, which has: %s" $pool.name $key $pool.backend (join ", " $backend.settings)) }}
    {{- end }}
    {{- if not (has (toJson $value) (list "null" "\"\"" "[]")) }}
      {{- $given = append $given (lower $key) }}
    {{- end }}
  {{- end }}
  {{- range $backend.required }}
    {{- if not (has (lower .) $given) }}
      {{- fail (printf "pool %q: the backend %s needs %s under settings" $pool.name $pool.backend .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range .Values.pools }}
  {{- if .csi }}
    {{- if has (print .name "-csi") $names }}
      {{- fail (printf "the pools %q and \"%[1]s-csi\" would both have the class stowage-%[1]s-csi; rename one" .name) }}
    {{- end }}
    {{- $names = append $names (print .name "-csi") }}
  {{- end }}
{{- end }}

{{- if and .Values.defaultClass (not (has .Values.defaultClass $names)) }}
  {{- fail (printf "the default class %q is not the name of a pool; give one of: %s" .Values.defaultClass (join ", " $names)) }}
{{- end }}

{{- range $name, $limit := (.Values.resources).limits }}
  {{- $request := get ($.Values.resources.requests | default dict) $name | default 0 }}
  {{- if gt (include "stowage.number" $request | float64) (include "stowage.number" $limit | float64) }}
    {{- fail (printf "the %s limit %s is below the request %s; raise the limit, or lower the request" $name (include "stowage.text" $limit) (include "stowage.text" $request)) }}
  {{- end }}
{{- end }}

{{- range $object := list "podMonitor" "prometheusRule" }}
  {{- if hasKey ((index $.Values $object).labels | default dict) "app.kubernetes.io/name" }}
    {{- fail (printf "%s.labels: app.kubernetes.io/name is always stowage; leave it out" $object) }}
  {{- end }}
{{- end }}
