package pvsource

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func pvOf(source corev1.PersistentVolumeSource) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "data.p"}, Spec: corev1.PersistentVolumeSpec{PersistentVolumeSource: source}}
}

func TestASourceSurvivesTheOtherKind(t *testing.T) {
	for handle, options := range map[string]map[string]string{"data.p": nil, "existing:old": {"existing": "old", "user": "kube"}} {
		flex := corev1.PersistentVolumeSource{FlexVolume: &corev1.FlexPersistentVolumeSource{
			Driver: "stowage/p", FSType: "xfs", ReadOnly: true, SecretRef: &corev1.SecretReference{Name: "key"}, Options: options,
		}}
		s, isStowage := Of(pvOf(flex))
		require.True(t, isStowage)
		s.CSI = true
		csi := s.Spec()
		require.Equal(t, "p.stowage "+handle, csi.CSI.Driver+" "+csi.CSI.VolumeHandle)
		require.NotContains(t, csi.CSI.VolumeAttributes, "existing")

		s, isStowage = Of(pvOf(csi))
		require.True(t, isStowage)
		s.CSI = false
		require.Equal(t, flex, s.Spec())
	}
}

func TestOtherDriversAreNotTakenForStowage(t *testing.T) {
	for _, source := range []corev1.PersistentVolumeSource{
		{}, {CSI: &corev1.CSIPersistentVolumeSource{Driver: "stowage.example"}}, {FlexVolume: &corev1.FlexPersistentVolumeSource{Driver: "acme/stowage"}},
	} {
		_, isStowage := Of(pvOf(source))
		require.False(t, isStowage, source)
	}
	_, isStowage := OfProvisioner("rancher.io/local-path")
	require.False(t, isStowage)
}

func TestAPoolMayBeNamedLikeAProvisioner(t *testing.T) {
	for _, want := range []Source{{Pool: "stowage-p"}, {Pool: "stowage-p", CSI: true}} {
		got, _ := OfProvisioner(want.Provisioner())
		require.Equal(t, want, got)
	}
}
