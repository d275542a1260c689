package adopt

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/pool"
)

const id = "0d6b7c9e-5a41-4c0e-9f3a-2b8d1e7f6a50"

type translation struct {
	pool pool.Pool
	text string
	flex *corev1.FlexPersistentVolumeSource
}

func translate(t *testing.T, from corev1.PersistentVolumeSource) (translation, error) {
	t.Helper()
	old := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "old"},
		Spec:       corev1.PersistentVolumeSpec{PersistentVolumeSource: from, PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete},
	}
	require.True(t, isInTree(old))
	src, err := Cluster{}.sourceOf(t.Context(), old)
	require.NoError(t, err)
	name, text, err := src.pool()
	if err != nil {
		return translation{}, err
	}
	adopted := src.volume(old, name)
	require.False(t, isInTree(adopted))
	require.Equal(t, corev1.PersistentVolumeReclaimRetain, adopted.Spec.PersistentVolumeReclaimPolicy)
	p, err := pool.Parse([]byte(text))
	require.Equal(t, "stowage/"+p.Name, adopted.Spec.FlexVolume.Driver)
	return translation{p, text, adopted.Spec.FlexVolume}, err
}

func TestQuobyte(t *testing.T) {
	quobyte := func(v corev1.QuobyteVolumeSource) (translation, error) {
		return translate(t, corev1.PersistentVolumeSource{Quobyte: &v})
	}
	mapped, err := quobyte(corev1.QuobyteVolumeSource{Registry: "two:7861,one:7861", Volume: "data", User: "app", Group: "staff", ReadOnly: true})
	require.NoError(t, err)
	require.Equal(t, "quobyte", mapped.pool.Kind.Name)
	require.Equal(t, "one:7861,two:7861", mapped.pool.Settings["registry"])
	require.Equal(t, map[string]string{"existing": "app#staff@data", "readOnly": "true"}, mapped.flex.Options)

	plain, err := quobyte(corev1.QuobyteVolumeSource{Registry: "one:7861,two:7861", Volume: "logs"})
	require.NoError(t, err)
	require.Equal(t, map[string]string{"existing": "root#nfsnobody@logs"}, plain.flex.Options)
	require.Equal(t, mapped.pool.Name, plain.pool.Name, "the order of registries makes no second pool")

	_, err = quobyte(corev1.QuobyteVolumeSource{Registry: "one", Volume: "data"})
	require.ErrorIs(t, err, backends.ErrInvalid)
	require.ErrorContains(t, err, "HOST:PORT")
}

func TestPhoton(t *testing.T) {
	for fsType, want := range map[string]string{"xfs": "xfs", "ext3": "", "": ""} {
		got, err := translate(t, corev1.PersistentVolumeSource{PhotonPersistentDisk: &corev1.PhotonPersistentDiskVolumeSource{PdID: id, FSType: fsType}})
		require.NoError(t, err)
		require.Equal(t, "photon", got.pool.Kind.Name)
		require.False(t, got.pool.ControllerAttaches, "a controller could never detach it")
		require.Contains(t, got.text, "# Before you install this pool, set endpoint and project")
		require.Equal(t, want, got.flex.FSType)
		require.Equal(t, map[string]string{"existing": id}, got.flex.Options)
	}
}

func TestThePlanSaysWhatDiffersFromTheOldPlugin(t *testing.T) {
	notes := func(from corev1.PersistentVolumeSource, finalizers ...string) string {
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Finalizers: finalizers}, Spec: corev1.PersistentVolumeSpec{PersistentVolumeSource: from}}
		return strings.Join(differences(pv), "; ")
	}
	require.Contains(t, notes(corev1.PersistentVolumeSource{PhotonPersistentDisk: &corev1.PhotonPersistentDiskVolumeSource{}}), "fsGroup")
	require.Contains(t, notes(corev1.PersistentVolumeSource{Flocker: &corev1.FlockerVolumeSource{}}), "SELinux")
	rbd := corev1.PersistentVolumeSource{RBD: &corev1.RBDPersistentVolumeSource{}}
	require.Empty(t, notes(rbd, "kubernetes.io/pv-protection", "external-provisioner.volume.kubernetes.io/finalizer"))
	require.Equal(t, "it loses the finalizer example.com/hold", notes(rbd, "example.com/hold"))
}

func TestFlocker(t *testing.T) {
	for want, from := range map[string]corev1.FlockerVolumeSource{id: {DatasetUUID: id}, "data": {DatasetName: "data"}} {
		got, err := translate(t, corev1.PersistentVolumeSource{Flocker: &from})
		require.NoError(t, err)
		require.Equal(t, "flocker", got.pool.Kind.Name)
		require.Contains(t, got.text, "# Before you install this pool, set endpoint")
		require.Equal(t, map[string]string{"existing": want}, got.flex.Options)
	}
}
