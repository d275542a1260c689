//go:build e2e && soak

package nodes

import (
	"testing"

	"stowage/tests/internal/guest"
)

const onARM64 = `[ $(uname -m) = aarch64 ]
	pool() { printf 'name: %s\nbackend: %s\nroot: /run/disk\ntimeout: %s\n' $1 $1 ${2:-5m} >pool.yaml; }
	export STOWAGE_POOL=/run/pool.yaml; data='{"name": "data"}'
	truncate -s 4G image; mkfs.ext4 -q image; mkdir disk; mount -o loop image disk
	exits() { wanted=$1; shift; status=0; "$@" || status=$?; [ $status = $wanted ]; }
`

func TestAVolumesLifeOnARM64(t *testing.T) {
	guest.RunOnARM64(t, onARM64+`for backend in image dir; do
			pool $backend
			stowage-lite init | grep Success
			stowage-lite provision '{"name": "data", "size": "32Mi"}'
			stowage-lite mount m "$data"
			sum=$(head -c 8M /dev/urandom | tee m/file | md5sum)
			[ $backend = dir ] || exits 1 fallocate -l 40M m/big
			stowage-lite expandfs "$data" '' m 96Mi 32Mi
			stowage-lite describe -o json data | grep '"size": *100663296'
			fallocate -l 40M m/big
			if [ $backend = image ]; then
				stowage-lite snapshot create data monday
				echo later >m/later
				stowage-lite provision '{"name": "copy", "fromSnapshot": "monday"}'
				stowage-lite mount c '{"name": "copy"}'; [ "$(md5sum <c/file)" = "$sum" ]; [ ! -e c/later ]; stowage-lite unmount c
				stowage-lite snapshot rm monday; stowage-lite rm copy
			else
				exits 1 stowage-lite snapshot create data monday
			fi
			exits 1 stowage-lite delete "$data"
			stowage-lite unmount m; [ ! -e m/file ]
			[ $backend = dir ] || e2fsck -fn disk/image/volumes/data-*/image
			stowage-lite mount m '{"name": "data", "readOnly": true}'; [ "$(md5sum <m/file)" = "$sum" ]; exits 1 touch m/new
			stowage-lite unmount m
			stowage-lite delete "$data"
			[ -z "$(ls disk/$backend/volumes)$(ls disk/$backend/records)" ]; [ $(losetup --all | wc -l) = 1 ]
		done`)
}

func TestTheSupervisorOnARM64(t *testing.T) {
	guest.RunOnARM64(t, onARM64+`pool image; new='{"name": "data", "size": "8Mi"}'
		exits 0 stowage-lite init
		exits 1 stowage-lite mount m "$data"
		exits 1 stowage-lite no-such-verb
		exits 0 env --ignore-signal=CHLD stowage-lite init

		mkdir slow; mkfifo started
		printf '#!/bin/sh\necho $PPID >/run/started; while kill -0 $PPID; do sleep 0.1; done\n' >slow/mkfs.ext4; chmod +x slow/mkfs.ext4
		start() {
			PATH=/run/slow:$PATH env --default-signal stowage-lite provision "$new" >reply & supervisor=$!
			read worker <started; grep -E "^PPid:.$supervisor\$" /proc/$worker/status
		}
		ended() { while [ -e /proc/$worker/exe ]; do sleep 0.1; done; stowage-lite gc; [ -z "$(ls -A disk/image/volumes)" ]; }
		for signal in TERM INT; do start; kill -s $signal $supervisor; exits 1 wait $supervisor; grep interrupted reply; ended; done
		start; kill -s KILL $supervisor; exits 137 wait $supervisor; ended; [ ! -s reply ]
		start; kill -s KILL $worker; exits 137 wait $supervisor; ended
		start; kill -s STOP $worker; sleep 1; kill -s CONT $worker; kill $supervisor; exits 1 wait $supervisor; grep interrupted reply; ended

		# The call ends, and leaves behind a worker that cannot.
		mkdir freezing; pool image 20s
		printf '#!/bin/sh\necho $PPID >/run/worker; /sbin/mkfs.ext4 "$@" && fsfreeze --freeze /run/disk\n' >freezing/mkfs.ext4; chmod +x freezing/mkfs.ext4
		exits 1 env PATH=/run/freezing:$PATH stowage-lite provision "$new" >reply; grep stuck reply
		grep 'State:.D' /proc/$(cat worker)/task/*/status
		fsfreeze --unfreeze disk; pool image; stowage-lite provision "$new"`)
}
