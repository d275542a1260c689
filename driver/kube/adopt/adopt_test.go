package adopt

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
)

func TestVolumesThatStillWorkAreAdoptedOnlyByName(t *testing.T) {
	client := fake.NewClientset()
	for name, source := range map[string]corev1.PersistentVolumeSource{
		"cephfs": {CephFS: &corev1.CephFSPersistentVolumeSource{}},
		"nfs":    {NFS: &corev1.NFSVolumeSource{}},
		"cifs":   {FlexVolume: &corev1.FlexPersistentVolumeSource{Driver: "fstab/cifs"}},
	} {
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeSpec{PersistentVolumeSource: source}}
		require.True(t, isAdoptable(pv), name)
		require.NoError(t, client.Tracker().Add(pv))
	}
	names, err := Cluster{Client: client}.candidates(t.Context(), nil)
	require.NoError(t, err)
	require.Equal(t, []string{"cephfs"}, names)
}
