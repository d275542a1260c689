apiVersion: v1
kind: ConfigMap
{{ include "stowage.metadata" (dict "root" . "name" "stowage-pools") }}
data:
{{- range .Values.pools }}
  {{ .name }}.yaml: {{ print (toYaml .) "\n" | toJson }}
{{- end }}
{{- range (include "stowage.pools" . | fromJson).all }}
{{- if .nodeLocal }}
---
# There is no CSI driver. This makes the scheduler heed each node's free space.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .class }}
  labels: {app.kubernetes.io/name: stowage, stowage/pool: {{ toJson .name }}}
spec: {attachRequired: false, storageCapacity: true}
{{- end }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .class }}
  labels: {app.kubernetes.io/name: stowage, stowage/pool: {{ toJson .name }}}
  {{- if eq .name ($.Values.defaultClass | default "") }}
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
  {{- end }}
provisioner: {{ .class }}
reclaimPolicy: {{ $.Values.reclaimPolicy }}
allowVolumeExpansion: {{ .grows }}
volumeBindingMode: {{ .binding }}
{{- end }}
