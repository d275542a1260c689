# What the templates know of each backend. The first way to attach is the default.
# Written by: go test -tags e2e ./tests/e2e/chart -run Table -update
image:
  nodeLocal: true
  zoned: false
  attach: [node, controller]
  settings: [keepFree, thin]
  required: []
dir:
  nodeLocal: true
  zoned: false
  attach: [node]
  settings: [quota, keepFree, overcommit]
  required: []
rbd:
  nodeLocal: false
  zoned: false
  attach: [node]
  settings: [monitors, pool, user, keyFile, mapper]
  required: [monitors]
glusterfs:
  nodeLocal: false
  zoned: false
  attach: [node]
  settings: [servers, volume, quota]
  required: [servers]
portworx:
  nodeLocal: false
  zoned: false
  attach: [node]
  settings: [endpoint, tokenFile, caFile]
  required: []
quobyte:
  nodeLocal: false
  zoned: false
  attach: [node]
  settings: [registry, apiServer, apiUser, passwordFile, caFile]
  required: [registry]
cinder:
  nodeLocal: false
  zoned: true
  attach: [controller, node]
  settings: [cloudsFile, cloud, caFile]
  required: []
vsphere:
  nodeLocal: false
  zoned: false
  attach: [controller, node]
  settings: [url, user, passwordFile, datacenter, defaultDatastore, caFile]
  required: [url, user, passwordFile, datacenter, defaultDatastore]
gcepd:
  nodeLocal: false
  zoned: true
  attach: [controller, node]
  settings: [project, credentialsFile, endpoint, caFile]
  required: [project]
azuredisk:
  nodeLocal: false
  zoned: true
  attach: [controller, node]
  settings: [subscription, resourceGroup, credentialsFile, endpoint, authority, caFile]
  required: [subscription, resourceGroup]
photon:
  nodeLocal: false
  zoned: false
  attach: [controller, node]
  settings: [endpoint, project, tokenFile, defaultFlavor, caFile]
  required: [endpoint, project]
flocker:
  nodeLocal: false
  zoned: false
  attach: [node]
  settings: [endpoint, caFile, certFile, keyFile]
  required: [endpoint]
