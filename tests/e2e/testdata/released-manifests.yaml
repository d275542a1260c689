apiVersion: v1
kind: Namespace
metadata:
  name: stowage
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: stowage, namespace: stowage}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: stowage}
rules:
  # patch is for the finalizer.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  # update selects a node for a claim, or gives the claim back to the scheduler.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: stowage}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stowage}
subjects: [{kind: ServiceAccount, name: stowage, namespace: stowage}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: stowage, namespace: stowage}
rules:
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: stowage, namespace: stowage}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stowage}
subjects: [{kind: ServiceAccount, name: stowage, namespace: stowage}]
---
# There is no CSI driver. This makes the scheduler heed each node's free space.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: stowage-local}
spec: {attachRequired: false, storageCapacity: true}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: stowage-local
  labels: {stowage/pool: "local"}
provisioner: stowage-local
reclaimPolicy: Delete
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: ConfigMap
metadata: {name: stowage-pools, namespace: stowage}
data:
  local.yaml: "name: local\nbackend: image\nroot: /var/lib/stowage\n"
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: stowage, namespace: stowage}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: stowage}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stowage}
      annotations:
        stowage/pools: "3938663b79e7ff6c6ba33366d4bc28a4ea782c19edab8c0d4f57bb3aae844213"
        prometheus.io/scrape: "true"
        prometheus.io/port: "9808"
    spec:
      serviceAccountName: stowage
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      # If the container is killed during a clone, the process that thaws the source must outlive it.
      hostPID: true
      containers:
        - name: stowage
          image: "stowage:dev"
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --listen=:9808
            - --pool=/etc/stowage/pools/local.yaml
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports: [{name: metrics, containerPort: 9808}]
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 30}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2}
          resources: {requests: {cpu: 10m, memory: 48Mi}}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # Both ways: gc must see the kubelet's mounts, and the node must see gc's unmounts.
            - {name: host, mountPath: /host, mountPropagation: Bidirectional}
            - {name: pools, mountPath: /etc/stowage/pools, readOnly: true}
            - {name: secret-local, mountPath: /etc/stowage/credentials/local, readOnly: true}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: pools, configMap: {name: stowage-pools}}
        - {name: secret-local, secret: {secretName: stowage-local, optional: true, defaultMode: 256}}
