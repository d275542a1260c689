{{- with (include "stowage.pools" . | fromJson).attaching }}
# Forbid inline volumes of pools with controller attach: the disk would be attached before the driver could check the pod's namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: stowage-no-inline
  labels: {app.kubernetes.io/name: stowage}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  validations:
    - expression: >-
        !has(object.spec.volumes) || object.spec.volumes.all(v, !has(v.flexVolume) ||
        !(v.flexVolume.driver in [{{ range $i, $driver := . }}{{ if $i }}, {{ end }}{{ toJson $driver }}{{ end }}]))
      message: a Stowage pool that the controller attaches cannot be used inline; use a PersistentVolumeClaim
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stowage-no-inline
  labels: {app.kubernetes.io/name: stowage}
spec: {policyName: stowage-no-inline, validationActions: [Deny]}
{{- end }}
