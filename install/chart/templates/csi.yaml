{{- range (include "stowage.pools" . | fromJson).all }}
{{- if .csi }}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .name }}.stowage
  labels: {app.kubernetes.io/name: stowage, stowage/pool: {{ toJson .name }}}
# podInfoOnMount gives the driver the pod's namespace, which its access rules need.
spec: {attachRequired: {{ .attaches }}, storageCapacity: {{ .nodeLocal }}, podInfoOnMount: true, fsGroupPolicy: File}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .class }}-csi
  labels: {app.kubernetes.io/name: stowage, stowage/pool: {{ toJson .name }}}
  {{- if eq (print .name "-csi") ($.Values.defaultClass | default "") }}
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
  {{- end }}
provisioner: {{ .name }}.stowage
reclaimPolicy: {{ $.Values.reclaimPolicy }}
allowVolumeExpansion: {{ .grows }}
volumeBindingMode: {{ .binding }}
{{- if kindIs "bool" $.Values.snapshotClasses | ternary $.Values.snapshotClasses ($.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1/VolumeSnapshotClass") }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ .class }}-csi
  labels: {app.kubernetes.io/name: stowage, stowage/pool: {{ toJson .name }}}
  # Kubernetes allows one default VolumeSnapshotClass for each driver.
  annotations: {snapshot.storage.kubernetes.io/is-default-class: "true"}
driver: {{ .name }}.stowage
deletionPolicy: {{ $.Values.reclaimPolicy }}
{{- end }}
{{- end }}
{{- end }}
