{{- $namespace := include "stowage.namespace" . }}
{{- if ne $namespace .Release.Namespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ toJson $namespace }}
  labels: {app.kubernetes.io/name: stowage, pod-security.kubernetes.io/enforce: privileged}
  # Keep the namespace on uninstall: it may hold Secrets, and objects that are not Stowage's.
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
