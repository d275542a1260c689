apiVersion: v2
name: stowage
description: Persistent volumes on a node's own disks or on shared storage, through FlexVolume
type: application
version: 0.1.0
