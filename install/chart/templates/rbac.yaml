{{- $namespace := include "stowage.namespace" . | toJson }}
{{- $metadata := include "stowage.metadata" (dict "root" . "name" "stowage") }}
{{- $pools := include "stowage.pools" . | fromJson }}
{{- $leases := prepend $pools.shared "stowage" }}
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage
  labels: {app.kubernetes.io/name: stowage}
rules:
  # patch is for the finalizer.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  # update selects a node for a claim, or gives the claim back to the scheduler.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  # To find the pods that set nodeName, and the claims that belong to one pod.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # To mark a claim Bound before its pod starts, and to correct its size after a failed expansion.
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [update]}
  # To mark a new PV Bound, which saves the controller manager a request for each claim.
  - {apiGroups: [""], resources: [persistentvolumes/status], verbs: [patch]}
  {{- if $pools.hasCSI }}
  # To take and remove snapshots, and to restore one to a claim.
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get]}
  {{- end }}
  {{- if $pools.hasCSIAttaching }}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch, patch]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stowage
  labels: {app.kubernetes.io/name: stowage}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stowage}
subjects: [{kind: ServiceAccount, name: stowage, namespace: {{ $namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ $metadata }}
rules:
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, create, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: {{ toJson $leases }}, verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stowage}
subjects: [{kind: ServiceAccount, name: stowage, namespace: {{ $namespace }}}]
