#!/bin/bash
# Usage, as root: unshare --mount write-pools.sh DRIVER OUTPUT.tar.gz
# Stores the pools of a node that has lost power. Add one for each new format
# version, and never replace one: every later driver must open them all.
set -euo pipefail

driver=$(realpath "$1") output=$(realpath "$2")
mount -t tmpfs tmpfs /var/lib
cd /var/lib
printf 'name: images\nbackend: image\nsettings: {keepFree: 0}\ninline: {namespaces: [shop], maxSize: 1Gi, maxTotal: 2Gi}\n' >images.yaml
printf 'name: dirs\nbackend: dir\ninline: {maxTotal: 2Gi}\n' >dirs.yaml

# fill NAME OPTIONS leaves a file in the volume, and the record of a mount that is gone.
fill() {
	local dir=/var/lib/kubelet/pods/fixture/volumes/stowage~$pool/$1
	"$driver" mount "$dir" "{\"name\": \"$1\", $2}"
	echo "$1" >"$dir/file"
	umount "$dir"
}

for pool in images dirs; do
	export STOWAGE_POOL=$PWD/$pool.yaml
	"$driver" provision '{"name": "owned", "size": "4Mi", "namespace": "shop", "mode": "0750"}'
	fill owned '"kubernetes.io/pod.namespace": "shop"'
	fill inline '"kubernetes.io/pod.namespace": "shop", "size": "4Mi"'
	fill pv.grown '"size": "4Mi"'
	"$driver" expandvolume '{"name": "pv.grown"}' '' 16Mi 4Mi
done
pool=images STOWAGE_POOL=$PWD/images.yaml
fill xfs '"size": "300Mi", "fsType": "xfs"'
"$driver" snapshot create owned monday

# A raw block volume stays mounted until the archive is written, so that its record and its holder's mark are in it.
"$driver" provision '{"name": "raw", "size": "4Mi", "volumeMode": "Block"}'
"$driver" mount /var/lib/raw '{"name": "raw", "volumeMode": "Block"}'
trap '"$driver" unmount /var/lib/raw' EXIT
echo raw | dd of=/var/lib/raw conv=fsync status=none

for image in stowage/images/volumes/*/image; do
	fallocate --dig-holes "$image"
done
tar --sparse --numeric-owner --exclude=stowage.log -czf "$output" ./*.yaml stowage
