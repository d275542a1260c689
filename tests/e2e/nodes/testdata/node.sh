# shellcheck shell=sh
# Stand-ins for the kubelet and for pods, for the scripts that a node runs.

plugins=/usr/libexec/kubernetes/kubelet-plugins/volume/exec

# Has kubelet.service run a command.
kubelet() {
	printf '%s\n' "$*" >/run/kubelet/request
	[ "$(cat /run/kubelet/status)" = 0 ]
}

volume_dir() { echo "/var/lib/kubelet/pods/$1/volumes/stowage~$1/data"; }

# Each of these takes a pool, whose one volume is "data".
mount_volume() { kubelet "$plugins/stowage~$1/$1 mount $(volume_dir "$1") '{\"name\": \"data\", \"size\": \"64Mi\"}'"; }
unmount_volume() { kubelet "$plugins/stowage~$1/$1 unmount $(volume_dir "$1")"; }

# Runs the script $2 in a container with the volume at /data, in a scope as containerd would.
start_pod() {
	mkdir -p "/run/pods/$1/rootfs/bin"
	cp /bin/busybox "/run/pods/$1/rootfs/bin"
	mount --bind "/run/pods/$1/rootfs" "/run/pods/$1/rootfs"
	mount -o remount,bind,exec "/run/pods/$1/rootfs"
	printf '%s\n' "$2" >"/run/pods/$1/rootfs/script"
	cat >"/run/pods/$1/config.json" <<-END
		{"ociVersion": "1.0.2", "root": {"path": "rootfs"},
		"process": {"args": ["/bin/busybox", "sh", "/script"], "cwd": "/data", "user": {"uid": 0, "gid": 0}},
		"mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
			{"destination": "/data", "type": "bind", "source": "$(volume_dir "$1")", "options": ["rbind", "rprivate"]}],
		"linux": {"cgroupsPath": "system.slice:cri-containerd:$1", "namespaces": [{"type": "mount"}, {"type": "pid"}]}}
	END
	runc --systemd-cgroup run --detach --bundle "/run/pods/$1" "$1"
}

await() { timeout 120 sh -c "until $1; do sleep 0.5; done"; }
