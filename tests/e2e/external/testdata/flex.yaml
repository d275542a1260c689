StorageClass: {FromExistingClassName: xfs-flex}
DriverInfo:
  Name: stowage-suite
  SupportedSizeRange: {Min: 320Mi} # xfs needs 300 MB
  MaxFileSize: 104857600
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
  TopologyKeys: [kubernetes.io/hostname]
  Capabilities:
    persistence: true
    fsGroup: true
    exec: true
    multipods: true
    pvcDataSource: true
    controllerExpansion: true
    nodeExpansion: true
    singleNodeVolume: true
    topology: true
    readWriteOncePod: true
  StressTestOptions: {NumPods: 4, NumRestarts: 3}
