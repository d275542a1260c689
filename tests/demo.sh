#!/bin/sh
# Shows the life of a volume, in a scratch pool. `make demo` runs it as root in
# a mount namespace of its own.
set -eu

driver=$(realpath "$1")
scratch=$(mktemp -d /var/tmp/stowage-demo.XXXXXX)
cd "$scratch"
printf 'name: demo\nbackend: image\nroot: %s\nsettings: {keepFree: 0}\n' "$scratch" >pool.yaml
export STOWAGE_POOL="$scratch/pool.yaml"
unset STOWAGE_ROOT

stowage() { "$driver" "$@"; }
clean_up() { stowage unmount mnt >/dev/null && cd / && rm -r --one-file-system "$scratch"; }
trap clean_up EXIT

show() {
	printf '\n$ %s\n' "$1"
	eval "$1"
}

show "stowage provision '{\"name\": \"data\", \"size\": \"32Mi\"}'"
show "stowage mount mnt '{\"name\": \"data\"}'"
show "echo 'still here' >mnt/note"
if show "dd if=/dev/zero of=mnt/big bs=1M count=100 status=none" 2>&1; then
	echo "100 MiB fitted into a volume of 32" >&2
	exit 1
fi
show "stowage ls"
show "stowage unmount mnt"
show "stowage mount mnt '{\"name\": \"data\", \"readOnly\": true}'"
show "grep 'still here' mnt/note"
show "stowage unmount mnt"
show "stowage delete '{\"name\": \"data\"}'"
