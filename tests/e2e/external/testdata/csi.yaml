StorageClass: {FromExistingClassName: xfs-csi}
SnapshotClass: {FromName: true}
DriverInfo:
  Name: suite.stowage
  SupportedSizeRange: {Min: 320Mi} # xfs needs 300 MB
  MaxFileSize: 104857600
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
  SupportedMountOption: {noatime: {}, dirsync: {}}
  TopologyKeys: [kubernetes.io/hostname]
  Capabilities:
    persistence: true
    block: true
    fsGroup: true
    exec: true
    multipods: true
    snapshotDataSource: true
    pvcDataSource: true
    controllerExpansion: true
    nodeExpansion: true
    singleNodeVolume: true
    topology: true
    capacity: true
    readWriteOncePod: true
    multiplePVsSameID: true
  StressTestOptions: {NumPods: 4, NumRestarts: 3}
  VolumeSnapshotStressTestOptions: {NumPods: 2, NumSnapshots: 3}
