#!/bin/bash
# Installs what these tests need beyond tests/deps.sh, which comes first. Run it as root.
set -euo pipefail

tools=${STOWAGE_TEST_TOOLS:-/opt/stowage-test}
export DEBIAN_FRONTEND=noninteractive

if ! command -v qemu-system-aarch64 >/dev/null; then
	apt-get update -qq
	apt-get -o DPkg::Lock::Timeout=600 install -qq --no-install-recommends qemu-system-arm
fi

# These are only unpacked. apt gets lists of its own, so this machine gains no architecture.
if [[ ! -e $tools/arm64 ]]; then
	root=$tools/arm64.new state=$tools/arm64.apt
	rm -rf "$root" "$state"
	mkdir -p "$root" "$state"/{lists,archives}/partial
	options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
		-o Dir::State="$state" -o Dir::State::status=/dev/null -o Dir::Cache="$state")
	apt-get "${options[@]}" update
	apt-get "${options[@]}" install --download-only --no-install-recommends busybox-static e2fsprogs util-linux mount dash coreutils grep
	kernel=$(apt-cache "${options[@]}" depends linux-image-arm64 | awk '$1 == "Depends:" { print $2; exit }')
	env -C "$state/archives" apt-get "${options[@]}" download "$kernel"
	for package in "$state"/archives/*.deb; do dpkg --extract "$package" "$root"; done
	depmod --basedir "$root" "${kernel#linux-image-}"
	ln -s "boot/vmlinuz-${kernel#linux-image-}" "$root/vmlinuz"
	mkdir -p "$root"/{proc,sys,dev,run,tmp,var/{lib,log,tmp}}
	rm -r "$state"
	mv "$root" "$tools/arm64"
fi

# A whole node, from which each test makes a disk.
if [[ ! -e $tools/node ]]; then
	root=$tools/node.new
	rm -rf --one-file-system "$root"
	cp -a "$tools/debian" "$root"
	printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
	apt-config dump | grep -i '^Acquire::.*proxy' >"$root/etc/apt/apt.conf.d/proxy" || true
	cp -a "$tools/guest/lib/modules" "$root/lib"
	cp /etc/resolv.conf /etc/hosts "$root/etc"
	unshare --mount --pid --fork --mount-proc="$root/proc" chroot "$root" sh -ec 'apt-get update -qq
		apt-get install -qq --no-install-recommends systemd-sysv udev dbus kmod ifupdown iproute2 procps runc busybox-static \
			glusterfs-client ceph-common rbd-fuse rbd-nbd selinux-policy-default policycoreutils
		apt-get clean
		setfiles -F -e /proc /etc/selinux/default/contexts/files/file_contexts /' >/dev/null
	mv "$root" "$tools/node"
fi
