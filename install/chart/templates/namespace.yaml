{{- $namespace := include "stowage.namespace" . }}
{{- if ne $namespace .Release.Namespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ toJson $namespace }}
  labels: {app.kubernetes.io/name: stowage, pod-security.kubernetes.io/enforce: privileged}
  # It may hold Secrets, and other people's objects.
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
