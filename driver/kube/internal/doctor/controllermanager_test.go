package doctor

import (
	"testing"

	"stowage/driver/kube/internal/cluster"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
)

// The pod has the label and the mounts that kubeadm's phases/controlplane gives it.
func TestDoctorFindsAControllerManagerThatCannotSeeTheDrivers(t *testing.T) {
	const gce = "name: gce\nbackend: gcepd\nsettings: {project: shop}\n"
	for name, c := range map[string]struct {
		pool, mount string
		flags       []string
		faults      int
	}{
		"kubeadm 1.35":       {pool: gce, mount: "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"},
		"kubeadm 1.36":       {pool: gce, mount: "/etc/ssl/certs", faults: 1},
		"the nodes attach":   {pool: gce + "attach: node", mount: "/etc/ssl/certs"},
		"another directory":  {pool: gce, mount: "/opt/", flags: []string{"--flex-volume-plugin-dir=/opt/flex"}},
		"only the usual one": {pool: gce, mount: "/usr/libexec", flags: []string{"--flex-volume-plugin-dir", "/usr/libexec2"}, faults: 1},
	} {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "kube-controller-manager-a", Labels: map[string]string{"component": "kube-controller-manager"}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Command: c.flags, VolumeMounts: []corev1.VolumeMount{{MountPath: c.mount}}}}},
		}
		var d cluster.Diagnosis
		installation := &cluster.Cluster{Client: fake.NewClientset(pod), Pools: map[string]string{"gce": c.pool}}
		require.NoError(t, diagnoseControllerManagers(t.Context(), installation, &d))
		require.Len(t, d.Findings, c.faults, name)
	}
}
