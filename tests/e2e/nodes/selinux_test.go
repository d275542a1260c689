//go:build e2e && soak

package nodes

import (
	"testing"

	"stowage/tests/internal/servers"
)

// This holds docs/nodes.md to what happens under Debian's policy. That has no
// domain for containers, so the web server's stands in for one.
func TestSELinuxEnforcing(t *testing.T) {
	n, prelude := newNode(t, map[string]string{"image": "backend: image\n", "dir": "backend: dir\n", "gluster": servers.GetGluster(t).Pool("volume: gv0")})
	n.Boot(prelude+`restorecon -R /etc /root /usr/local; systemctl restart kubelet
		cp /bin/busybox /opt; chcon -t httpd_exec_t /opt/busybox
		setenforce 1
		for pool in $pools; do stowage --pool $pool.yaml install --plugin-dir $plugins; done
		confined() { systemd-run --quiet --wait /opt/busybox sh -c "$1"; }
		fails() { ! "$@"; }
		has_type() { stat -c %C $(volume_dir $1)/file | grep ":$2:"; }
		kubelet 'id -Z | grep :initrc_t:'
		confined 'read domain </proc/self/attr/current; [ $domain = system_u:system_r:httpd_t:s0 ]'

		for pool in image gluster; do
			stowage --pool $pool.yaml provision '{"name": "data", "size": "64Mi"}' | grep 'Failure.*SELinux is enforcing'
		done
		chcon -R -t fsadm_tmp_t /var/lib/stowage/image
		chcon -R -t mnt_t /var/lib/stowage/gluster/clients

		for pool in $pools; do
			mount_volume $pool; echo text >$(volume_dir $pool)/file; mkdir /mnt/$pool; mount --bind $(volume_dir $pool) /mnt/$pool
			kubelet "$plugins/stowage~$pool/$pool expandfs '{\"name\": \"data\"}' '' $(volume_dir $pool) 128Mi 64Mi"
		done
		kubelet "$plugins/stowage~image/image snapshot create data monday"
		has_type dir var_lib_t; has_type image unlabeled_t; has_type gluster fusefs_t
		for pool in image gluster; do fails confined "read text </mnt/$pool/file"; fails confined "echo >/mnt/$pool/new"; done
		fails chcon -R -t httpd_var_lib_t /mnt/gluster
		for pool in image dir; do chcon -R -t httpd_var_lib_t /mnt/$pool; confined "read text </mnt/$pool/file && echo >/mnt/$pool/new"; done

		for pool in $pools; do umount /mnt/$pool; unmount_volume $pool; done
		debugfs -w -R 'ssv state 2' /var/lib/stowage/image/volumes/data-*/image # so that the next mount checks it
		for pool in image dir; do mount_volume $pool; has_type $pool httpd_var_lib_t; unmount_volume $pool; done
		for pool in $pools; do stowage --pool $pool.yaml rm data; done`, "security=selinux enforcing=0")
}
