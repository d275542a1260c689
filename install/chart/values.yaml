# docs/install.md describes these.

image: stowage:dev

# The names of image pull Secrets in Stowage's namespace.
imagePullSecrets: []

# The agents' namespace. If empty, it is the release's namespace, or "stowage" if that is "default".
namespace: ""

# The pools. Each entry is the content of a pool.yaml.
pools:
  - name: local
    backend: image

# The name of the pool whose class is the cluster's default. POOL-csi means its CSI class.
defaultClass: ""

# The StorageClasses' reclaim policy: Delete or Retain.
reclaimPolicy: Delete

resources:
  requests: {cpu: 10m, memory: 48Mi}

tolerations:
  - operator: Exists

nodeSelector:
  kubernetes.io/os: linux

# The port on which the agents serve metrics.
port: 29808

# The kubelets' plugin directory. If empty, each node finds its own.
pluginDir: ""

# The kubelets' root directory, for pools with CSI. If empty, each node finds its own.
kubeletDir: ""

# Whether each pool with CSI gets a VolumeSnapshotClass. If null, it does where the cluster has that CRD.
snapshotClasses: null

# These need the Prometheus operator. The labels are those by which your Prometheus selects them.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
