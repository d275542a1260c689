package adopt

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"stowage/backends"
)

func claimedPV(from corev1.PersistentVolumeSource, mountOptions ...string) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{Spec: corev1.PersistentVolumeSpec{
		PersistentVolumeSource: from, MountOptions: mountOptions, ClaimRef: &corev1.ObjectReference{Namespace: "shop", Name: "data"},
	}}
}

func mustTranslate(t *testing.T, pv *corev1.PersistentVolume) translation {
	t.Helper()
	got, err := translatePV(t, pv)
	require.NoError(t, err)
	_, err = got.pool.Backend(nil)
	require.NoError(t, err)
	return got
}

func TestCephFS(t *testing.T) {
	cephfs := func(v corev1.CephFSPersistentVolumeSource, options ...string) *corev1.PersistentVolume {
		return claimedPV(corev1.PersistentVolumeSource{CephFS: &v}, options...)
	}
	plain := mustTranslate(t, cephfs(corev1.CephFSPersistentVolumeSource{Monitors: []string{"two:6789,one:6789"}}))
	require.Subset(t, plain.pool.Settings, backends.Values{"monitors": "one:6789,two:6789", "user": "admin", "keyFile": "/etc/ceph/admin.secret", "fsName": ""})
	require.Equal(t, map[string]string{"existing": "/"}, plain.flex.Options)

	v := corev1.CephFSPersistentVolumeSource{
		Monitors: []string{"one"}, Path: "apps/old/", User: "kube", SecretFile: "/unused", SecretRef: &corev1.SecretReference{Name: "ceph"}, ReadOnly: true,
	}
	full := mustTranslate(t, cephfs(v, "mds_namespace=second", "noatime", "ms_mode=secure"))
	require.Subset(t, full.pool.Settings, backends.Values{"user": "kube", "keyFile": "key", "fsName": "second", "mountOptions": "ms_mode=secure"})
	require.Equal(t, map[string]string{"existing": "/apps/old", "readOnly": "true", "mountOptions": "noatime"}, full.flex.Options)
	require.Contains(t, full.text, "kubectl -n shop get secret ceph ")

	_, err := translatePV(t, cephfs(v, "secret=hunter2"))
	require.ErrorContains(t, err, `mount option "secret"`)
	v.SecretRef.Name = "ceph; true"
	_, err = translatePV(t, cephfs(v))
	require.ErrorContains(t, err, "cannot name a Secret")
}

func TestNFS(t *testing.T) {
	nfs := func(path string, options ...string) *corev1.PersistentVolume {
		return claimedPV(corev1.PersistentVolumeSource{NFS: &corev1.NFSVolumeSource{Server: "files", Path: path}}, options...)
	}
	got := mustTranslate(t, nfs("/srv/old app/", "soft", "nfsvers=4.1, timeo=600", "noexec", "_netdev", "ro"))
	require.Subset(t, got.pool.Settings, backends.Values{"server": "files", "path": "", "mountOptions": "nfsvers=4.1,timeo=600"})
	require.Equal(t, map[string]string{"existing": "/srv/old app", "readOnly": "true", "mountOptions": "noexec"}, got.flex.Options)
	require.Contains(t, got.notes, "it loses the mount options soft")
	require.NotContains(t, got.notes, "FlexVolume has no mount options")
	require.Equal(t, got.pool.Name, mustTranslate(t, nfs("/other", "timeo=600", "nfsvers=4.1")).pool.Name)

	annotated := nfs("/", "vers=4")
	annotated.Annotations = map[string]string{corev1.MountOptionAnnotation: "vers=3,nolock"}
	require.Equal(t, "nolock,vers=3", mustTranslate(t, annotated).pool.Settings["mountOptions"])

	_, err := translatePV(t, nfs("/", "fscontext=x"))
	require.ErrorContains(t, err, `does not take its mount option "fscontext=x"`)
}

func flexPV(driver, secret string, options map[string]string) *corev1.PersistentVolume {
	v := &corev1.FlexPersistentVolumeSource{Driver: driver, FSType: "cifs", Options: options}
	if secret != "" {
		v.SecretRef = &corev1.SecretReference{Name: secret}
	}
	return claimedPV(corev1.PersistentVolumeSource{FlexVolume: v})
}

func fstabPV(secret, mountOptions string) *corev1.PersistentVolume {
	return flexPV("fstab/cifs", secret, map[string]string{"networkPath": `\\Files\Team Files$\app\`, "mountOptions": mountOptions})
}

func TestCIFS(t *testing.T) {
	got := mustTranslate(t, fstabPV("one", "dir_mode=0755,fmask=644,noperm,nolock,workgroup=SHOP,cache=loose,rw,"))
	require.Subset(t, got.pool.Settings, backends.Values{
		"server": "files", "share": "", "domain": "SHOP", "credentialsFile": "credentials", "mountOptions": "dir_mode=0755,file_mode=01204,noperm,nobrl",
	})
	require.Equal(t, &corev1.FlexPersistentVolumeSource{Driver: "stowage/" + got.pool.Name, Options: map[string]string{"existing": "Team Files$/app"}}, got.flex)
	require.Contains(t, got.text, "kubectl -n shop get secret one ")
	require.Contains(t, got.notes, "it loses the mount options cache=loose")
	require.NotEqual(t, mustTranslate(t, fstabPV("one", "")).pool.Name, mustTranslate(t, fstabPV("two", "")).pool.Name, "each Secret names its own user")

	azure := mustTranslate(t, flexPV("microsoft.com/smb", "one", map[string]string{"source": "//account.example/share", "mountoptions": "vers=3.0", "mountOptions": "uid=1"}))
	require.Equal(t, "vers=3.0", azure.pool.Settings["mountOptions"])
	require.Contains(t, azure.notes, "its option mountOptions is left out")
	require.Contains(t, azure.text, `"domain"`)

	require.False(t, isAdoptable(flexPV("example.com/cifs", "", nil)))
}

func TestCIFSOptionsThatSayWhoSignsIn(t *testing.T) {
	for _, options := range []string{"guest", "sec=none"} {
		require.NotContains(t, mustTranslate(t, fstabPV("one", options)).text, "credentials")
	}
	onNode := mustTranslate(t, fstabPV("one", "credentials=/etc/cifs"))
	require.Equal(t, "/etc/cifs", onNode.pool.Settings["credentialsFile"])
	require.NotContains(t, onNode.text, "kubectl")

	inline := mustTranslate(t, fstabPV("", "username=app,password=hunter2,,hunter3,vers=2.1"))
	require.Subset(t, inline.pool.Settings, backends.Values{"user": "app", "passwordFile": "password", "mountOptions": "vers=2.1"})
	require.Contains(t, inline.text, "put the password")
	require.NotContains(t, inline.text+inline.notes, "hunter")
}

func TestACIFSVolumeThatWouldLookDifferentIsRefused(t *testing.T) {
	for _, option := range strings.Fields("multiuser sec=krb5 snapshot=1") {
		_, err := translatePV(t, fstabPV("one", option))
		require.ErrorContains(t, err, option)
	}
	for _, unc := range []string{"", "files/share", "//files", "//files/share/.."} {
		_, err := translatePV(t, flexPV("fstab/cifs", "one", map[string]string{"networkPath": unc}))
		require.ErrorContains(t, err, "not //SERVER/SHARE")
	}
}
