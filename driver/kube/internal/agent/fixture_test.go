package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/backends"
	"stowage/driver/flex"
)

// fixture is the provisioner of the pool p on node1, with a fake API server and a script for a driver.
// The real ones are in tests/e2e.
type fixture struct {
	*provisioner
	t      *testing.T
	client *fake.Clientset
	events *record.FakeRecorder
	class  *storagev1.StorageClass
}

// newFixture gives the driver a script, which ends by printing its reply.
// It calls newController, so tests that use it cannot run in parallel.
func newFixture(t *testing.T, reach backends.AccessScope, script string, objects ...runtime.Object) fixture {
	f := newStoppedFixture(t, reach, script, objects...)
	f.startInformers()
	return f
}

// newStoppedFixture is for a test that adds pools, which the informers read without a lock.
func newStoppedFixture(t *testing.T, reach backends.AccessScope, script string, objects ...runtime.Object) fixture {
	program := filepath.Join(t.TempDir(), "driver")
	require.NoError(t, os.WriteFile(program, []byte("#!/bin/sh\necho \"$*\" >>\"$0.calls\"\n"+script), 0o755))
	f := fixture{t: t, events: record.NewFakeRecorder(100)}
	f.class = &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "class"}, Provisioner: "stowage-p", VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer)}
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node1", Labels: map[string]string{corev1.LabelHostname: "host1"}}}
	f.client = fake.NewClientset(append(objects, f.class, node)...)

	a := newAgent(Config{Client: f.client, Node: node.Name, Namespace: "stowage", DaemonSet: &DaemonSet{}})
	f.provisioner = a.addPool(Driver{Provisioner: f.class.Provisioner, FlexName: "stowage/p", Executable: program})
	f.pool, f.installer = &flex.Pool{Name: "p", Reach: reach}, &installer{kind: backends.Kind{Block: true}}
	f.state.checked, f.state.space = true, poolSpace{Free: 100 * backends.MiB, Largest: 100 * backends.MiB, Device: "8:0"}
	a.recorder, a.caches = f.events, a.newCaches()
	f.newController(t.Context())
	return f
}

func (f fixture) startInformers() {
	f.caches.start(f.t.Context())
	require.True(f.t, cache.WaitForCacheSync(f.t.Context().Done(), f.caches.synced))
}

func failing(code flex.Code) string {
	return fmt.Sprintf(`echo '{"status": "Failure", "code": %q, "message": "as it was told"}'; exit 1`, code)
}

const succeeding = `echo '{"status": "Success", "volume": {"size": 16777216}}'`

func newClaim(name, size string) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "shop", UID: types.UID(name)}}
	claim.Spec.StorageClassName = new("class")
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
	return claim
}

func (f fixture) provisionClaim(claim *corev1.PersistentVolumeClaim) (*corev1.PersistentVolume, controller.ProvisioningState, error) {
	return f.Provision(f.t.Context(), controller.ProvisionOptions{PVName: f.volumeName(claim), PVC: claim, StorageClass: f.class})
}

// calls returns the arguments of each run of the driver.
func (f fixture) calls() []string {
	text, _ := os.ReadFile(f.Executable + ".calls") // there is none before the first
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
}

// published returns "CAPACITY MAXIMUM" by class.
func (f fixture) published() map[string]string {
	all, err := f.client.StorageV1().CSIStorageCapacities(f.Namespace).List(f.t.Context(), metav1.ListOptions{})
	require.NoError(f.t, err)
	desired := map[string]string{}
	for _, c := range all.Items {
		desired[c.StorageClassName] = c.Capacity.String() + " " + c.MaximumVolumeSize.String()
	}
	return desired
}
