package adopt

import (
	"path"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"stowage/driver/pool"
)

// Whatever a PV says, its pool has the right backend and only settings that were meant, and the new PV names
// the same directory. The password among a share's options is never printed.
func FuzzTranslation(f *testing.F) {
	f.Add("files.example", "/srv/data", "vers=4.1,noatime,ro", "admin")
	f.Add("[fd00::1]", "team/a b", "uid=1000, file_mode=0644,domain=corp", "a\nroot: /")
	f.Add("10.0.0.1:6789,10.0.0.2", "../", "mds_namespace=fs", `"`)
	const password = "Xq7unguessable"
	f.Fuzz(func(t *testing.T, server, dir, options, user string) {
		for backend, from := range map[string]corev1.PersistentVolumeSource{
			"nfs":    {NFS: &corev1.NFSVolumeSource{Server: server, Path: dir}},
			"cephfs": {CephFS: &corev1.CephFSPersistentVolumeSource{Monitors: []string{server}, Path: dir, User: user}},
			"rbd":    {RBD: &corev1.RBDPersistentVolumeSource{CephMonitors: []string{server}, RBDImage: "image", RadosUser: user, Keyring: dir}},
			"smb": {FlexVolume: &corev1.FlexPersistentVolumeSource{Driver: "fstab/cifs", Options: map[string]string{
				"networkPath": "//" + server + "/" + dir, "mountOptions": "username=" + user + ",password=" + password + "," + options,
			}}},
		} {
			old := &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{PersistentVolumeSource: from, MountOptions: []string{options}}}
			src, err := Cluster{}.sourceOf(t.Context(), old)
			var name, text string
			if err == nil {
				name, text, err = src.pool()
			}
			if err != nil {
				require.NotContains(t, err.Error(), password)
				continue
			}
			require.NotContains(t, text, password)
			p, err := pool.Parse([]byte(text))
			require.NoError(t, err)
			require.True(t, p.Name == name && p.Kind.Name == backend && p.Root == "/var/lib/stowage" && p.Backup == nil && p.Settings["path"] == "", text)
			if backend == "nfs" || backend == "cephfs" {
				require.Equal(t, path.Join("/", dir), src.volume(old, name).Spec.FlexVolume.Options["existing"])
			}
		}
	})
}
