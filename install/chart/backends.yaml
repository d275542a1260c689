# What the templates know of each backend. The first way to attach is the default.
# Written by: go test -tags e2e ./tests/e2e/chart -run Table -update
image:
  nodeLocal: true
  zoned: false
  fixedSize: false
  attach: [node, controller]
  settings: [keepFree, thin]
  required: []
dir:
  nodeLocal: true
  zoned: false
  fixedSize: false
  attach: [node]
  settings: [quota, keepFree, overcommit]
  required: []
lvm:
  nodeLocal: true
  zoned: false
  fixedSize: false
  attach: [node, controller]
  settings: [volumeGroup, thinPool]
  required: [volumeGroup]
rbd:
  nodeLocal: false
  zoned: false
  fixedSize: false
  attach: [node]
  settings: [monitors, pool, user, keyFile, mapper, mapOptions]
  required: [monitors]
cephfs:
  nodeLocal: false
  zoned: false
  fixedSize: false
  attach: [node]
  settings: [monitors, user, keyFile, fsName, path, mounter, mountOptions, recursiveFSGroup]
  required: [monitors]
glusterfs:
  nodeLocal: false
  zoned: false
  fixedSize: false
  attach: [node]
  settings: [servers, volume, quota, clientOptions, recursiveFSGroup]
  required: [servers]
nfs:
  nodeLocal: false
  zoned: false
  fixedSize: false
  attach: [node]
  settings: [server, path, mountOptions, recursiveFSGroup]
  required: [server]
smb:
  nodeLocal: false
  zoned: false
  fixedSize: false
  attach: [node]
  settings: [server, share, path, mountOptions, user, domain, passwordFile, credentialsFile]
  required: [server]
portworx:
  nodeLocal: false
  zoned: false
  fixedSize: false
  attach: [node]
  settings: [endpoint, tokenFile, caFile]
  required: []
quobyte:
  nodeLocal: false
  zoned: false
  fixedSize: false
  attach: [node]
  settings: [registry, apiServer, apiUser, passwordFile, caFile, recursiveFSGroup]
  required: [registry]
cinder:
  nodeLocal: false
  zoned: true
  fixedSize: false
  attach: [controller, node]
  settings: [cloudsFile, cloud, ignoreVolumeAZ, caFile]
  required: []
vsphere:
  nodeLocal: false
  zoned: false
  fixedSize: false
  attach: [controller, node]
  settings: [url, user, passwordFile, datacenter, defaultDatastore, caFile]
  required: [url, user, passwordFile, datacenter, defaultDatastore]
gcepd:
  nodeLocal: false
  zoned: true
  fixedSize: false
  attach: [controller, node]
  settings: [project, credentialsFile, endpoint, caFile]
  required: [project]
azuredisk:
  nodeLocal: false
  zoned: true
  fixedSize: false
  attach: [controller, node]
  settings: [subscription, resourceGroup, credentialsFile, endpoint, authority, caFile]
  required: [subscription, resourceGroup]
photon:
  nodeLocal: false
  zoned: false
  fixedSize: true
  attach: [controller, node]
  settings: [endpoint, project, authority, user, passwordFile, tokenFile, defaultFlavor, caFile]
  required: [endpoint, project]
flocker:
  nodeLocal: false
  zoned: false
  fixedSize: true
  attach: [node]
  settings: [endpoint, caFile, certFile, keyFile]
  required: [endpoint]
