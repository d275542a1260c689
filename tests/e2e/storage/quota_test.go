//go:build e2e

package storage

import (
	"testing"

	"stowage/tests/internal/guest"
)

func TestADirVolumeStopsAtItsQuotaInAGuest(t *testing.T) {
	t.Parallel()
	guest.Run(t, `printf 'name: db\nbackend: dir\nroot: /run/disk\nsettings: {quota: true}\n' >pool.yaml
		export STOWAGE_POOL=/run/pool.yaml; data='{"name": "data"}'
		mebibytes() { echo $(($(stat -fc "$1 * %S" m) >> 20)); }
		# As in a pod: ext4 lets a process with this capability pass a quota.
		fill() { ! setpriv --bounding-set=-sys_resource dd if=/dev/zero of=m/$1 bs=1M count=64; }
		mkdir disk
		for mkfs in mkfs.xfs 'mkfs.ext4 -O quota,project'; do
			truncate -s 320M image; $mkfs -q image; mount -o loop,prjquota image disk
			stowage-lite init | grep '"supportsMetrics":true'
			stowage-lite provision '{"name": "data", "size": "8Mi"}'
			stowage-lite mount m "$data"; mkdir m/sub
			[ $(mebibytes %b) = 8 ]; fill sub/a; [ $(stat -c %s m/sub/a) -le 8388608 ]; [ $(mebibytes %a) = 0 ]
			stowage-lite mount other '{"name": "other", "size": "8Mi"}'; fallocate -l 4M other/file; stowage-lite unmount other

			stowage-lite expandfs "$data" '' m 24Mi 8Mi
			[ $(mebibytes %b) = 24 ]; fallocate -l 12M m/b
			stowage-lite describe data | grep -E '^Used: +(19|20)'
			stowage-lite unmount m; umount disk; mount -o loop,prjquota image disk
			stowage-lite mount m "$data"; [ $(mebibytes %b) = 24 ]; fill c; stowage-lite unmount m

			project=$(lsattr -pd disk/db/volumes/data-*/data | awk '{ print $1 }')
			chattr -p 7 disk/db/volumes/other-*/data; stowage-lite doctor | grep '^warning: quota: other'
			stowage-lite delete "$data"
			# Its limit has gone with it.
			mkdir disk/probe; chattr +P -p $project disk/probe; [ $(stat -fc %b disk/probe) = $(stat -fc %b disk) ]
			umount disk; rm image
		done`, []string{"xfs", "quota_v2"})
}
