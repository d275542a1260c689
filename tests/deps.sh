#!/bin/bash
# Installs what `make e2e` needs, on Debian 12. Run it as root.
set -euo pipefail

tools=${STOWAGE_TEST_TOOLS:-/opt/stowage-test}
kubernetes=$tools/kubernetes
packages=(
	e2fsprogs xfsprogs util-linux iproute2 openssl procps
	etcd-server containerd runc containernetworking-plugins busybox-static
	ceph-mon ceph-osd ceph-common rbd-fuse rbd-nbd rbd-mirror glusterfs-server glusterfs-client
	python3-cinder qemu-system-x86 kmod cpio debootstrap rpm zsh fio jq sqlite3 time strace
	libarchive-tools zstd xz-utils bzip2 rsync
	lvm2 thin-provisioning-tools nfs-common nfs-kernel-server nfs-ganesha nfs-ganesha-vfs samba cifs-utils ceph-mds ceph-fuse
)

if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
	# The tests start their own servers, so the packages must not.
	if [[ ! -e /usr/sbin/policy-rc.d ]]; then
		trap 'rm /usr/sbin/policy-rc.d' EXIT
		printf '#!/bin/sh\nexit 101\n' | install /dev/stdin /usr/sbin/policy-rc.d
	fi
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qq --no-install-recommends "${packages[@]}"
fi

# The guest's kernel is only unpacked. Installing it would change how this machine boots.
if [[ ! -e $tools/guest/vmlinuz ]]; then
	apt-get update -qq
	mkdir -p "$tools/guest"
	cd "$tools/guest"
	kernel=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2; exit }')
	apt-get -o APT::Sandbox::User=root download -qq "$kernel"
	dpkg --extract "$kernel"_*.deb .
	rm "$kernel"_*.deb
	depmod --basedir . "${kernel#linux-image-}"
	ln -s boot/vmlinuz-* vmlinuz
fi

# A Debian with nothing added, into which the packages are installed.
if [[ ! -e $tools/debian ]]; then
	# shellcheck disable=SC2016 # apt's own variable
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
	rm -rf --one-file-system "$tools/debian.new"
	unshare --mount debootstrap --variant=minbase bookworm "$tools/debian.new" "$mirror" >/dev/null
	mv "$tools/debian.new" "$tools/debian"
fi

if [[ ! -x $kubernetes/bin/kubelet ]]; then
	if ! command -v micromamba >/dev/null; then
		echo "Install micromamba, which fetches Kubernetes from conda-forge, or put Kubernetes' programs in $kubernetes/bin." >&2
		exit 1
	fi
	micromamba create --quiet --yes --prefix "$kubernetes" --channel conda-forge kubernetes-{server,node,client}=1.34.3
fi

if [[ ! -x $tools/helm/bin/helm ]]; then
	micromamba create --quiet --yes --prefix "$tools/helm" --channel conda-forge kubernetes-helm=4.2.0
fi

# Debian 12's restic is too old to say that a repository is missing.
if [[ ! -x $tools/backup/bin/restic ]]; then
	micromamba create --quiet --yes --prefix "$tools/backup" --channel conda-forge restic=0.18.1 minio-server=2025.01.20.14.49.07
fi

# Debian has promtool only in the package of the server, which the tests do not need.
if [[ ! -x $tools/prometheus/usr/bin/promtool ]]; then
	apt-get update -qq
	mkdir -p "$tools/prometheus"
	cd "$tools/prometheus"
	apt-get -o APT::Sandbox::User=root download -qq prometheus
	dpkg --extract prometheus_*.deb .
	rm prometheus_*.deb
fi
