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
# No CSI driver has this name. The object only makes the scheduler use each node's published capacity.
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
