package adopt

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/kubernetes/fake"

	"stowage/backends"
	"stowage/driver/pool"
)

const id = "0d6b7c9e-5a41-4c0e-9f3a-2b8d1e7f6a50"

type translation struct {
	pool pool.Pool
	text string
	flex *corev1.FlexPersistentVolumeSource

	notes string
}

func translate(t *testing.T, from corev1.PersistentVolumeSource, objects ...runtime.Object) (translation, error) {
	t.Helper()
	return translatePV(t, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "old"},
		Spec:       corev1.PersistentVolumeSpec{PersistentVolumeSource: from, PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete},
	}, objects...)
}

func translatePV(t *testing.T, old *corev1.PersistentVolume, objects ...runtime.Object) (translation, error) {
	t.Helper()
	require.True(t, isAdoptable(old))
	src, err := Cluster{Client: fake.NewClientset(objects...)}.sourceOf(t.Context(), old)
	if err != nil {
		return translation{}, err
	}
	name, text, err := src.pool()
	if err != nil {
		return translation{}, err
	}
	adopted := src.volume(old, name)
	require.False(t, isAdoptable(adopted))
	require.Equal(t, corev1.PersistentVolumeReclaimRetain, adopted.Spec.PersistentVolumeReclaimPolicy)
	p, err := pool.Parse([]byte(text))
	require.Equal(t, "stowage/"+p.Name, adopted.Spec.FlexVolume.Driver)
	return translation{p, text, adopted.Spec.FlexVolume, strings.Join(append(src.notes, differences(old)...), "; ")}, err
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

func TestPortworxIsAdoptedAtThePortOfItsService(t *testing.T) {
	from := corev1.PersistentVolumeSource{PortworxVolume: &corev1.PortworxVolumeSource{VolumeID: "1"}}
	service := func(target intstr.IntOrString) *corev1.Service {
		return &corev1.Service{
			ObjectMeta: metav1.ObjectMeta{Namespace: "kube-system", Name: "portworx-service"},
			Spec:       corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 9020, TargetPort: intstr.FromInt32(17017)}, {Port: 9001, TargetPort: target}}},
		}
	}
	openShift, err := translate(t, from, service(intstr.FromInt32(17001)))
	require.NoError(t, err)
	require.Equal(t, "http://127.0.0.1:17001", openShift.pool.Settings["endpoint"])

	usual, err := translate(t, from, service(intstr.FromInt32(9001)))
	require.NoError(t, err)
	require.NotContains(t, usual.text, "endpoint")
	for _, objects := range [][]runtime.Object{nil, {service(intstr.FromString("api"))}} {
		unknown, err := translate(t, from, objects...)
		require.NoError(t, err)
		require.Contains(t, unknown.text, "set endpoint unless")
		require.Equal(t, usual.pool.Name, unknown.pool.Name)
	}
}

func TestThePlanSaysWhatCannotGrowAndWhatIsNoLongerDeleted(t *testing.T) {
	notes := func(spec corev1.PersistentVolumeSpec) string {
		return strings.Join(differences(&corev1.PersistentVolume{Spec: spec}), "; ")
	}
	for _, from := range []corev1.PersistentVolumeSource{
		{Glusterfs: &corev1.GlusterfsPersistentVolumeSource{}}, {Quobyte: &corev1.QuobyteVolumeSource{}},
		{PhotonPersistentDisk: &corev1.PhotonPersistentDiskVolumeSource{}}, {Flocker: &corev1.FlockerVolumeSource{}},
	} {
		require.Contains(t, notes(corev1.PersistentVolumeSpec{PersistentVolumeSource: from}), "allowVolumeExpansion")
	}
	require.Contains(t, notes(corev1.PersistentVolumeSpec{PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete}), "retained")
}

func TestAnRBDVolumeWithNoSecretKeepsItsKeyring(t *testing.T) {
	got, err := translate(t, corev1.PersistentVolumeSource{RBD: &corev1.RBDPersistentVolumeSource{CephMonitors: []string{"one"}, RBDImage: "data", Keyring: "/etc/ceph/kube.keyring"}})
	require.NoError(t, err)
	require.Equal(t, "/etc/ceph/kube.keyring", got.pool.Settings["keyFile"])
	require.NotContains(t, got.text, "kubectl")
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
