package agent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/backends"
	"stowage/driver/flex"
)

func TestACloneThatTheDriverCallsImpossibleIsNotTriedForEver(t *testing.T) {
	program := filepath.Join(t.TempDir(), "driver")
	script := `#!/bin/sh
printf x >>"$0.calls"; echo '{"status": "Failure", "code": "Invalid", "message": "too slow"}'; exit 1`
	require.NoError(t, os.WriteFile(program, []byte(script), 0o755))
	d := &Driver{Provisioner: "stowage-p", FlexName: "stowage/p", Executable: program, pool: &flex.Pool{Name: "p", Reach: backends.OneNode}}
	source := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: "source", UID: "1"}, Spec: corev1.PersistentVolumeClaimSpec{VolumeName: "pv"}}
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
	pv.Spec.ClaimRef, pv.Spec.FlexVolume = &corev1.ObjectReference{UID: "1"}, &corev1.FlexPersistentVolumeSource{Driver: d.FlexName}
	p := new(provisioner)
	p.Client, p.Drivers = fake.NewClientset(source, pv), []*Driver{d}

	clone := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: "clone", UID: "2"}}
	clone.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "source"}
	for range 2 * cloneAttempts {
		_, _, err := p.Provision(t.Context(), controller.ProvisionOptions{PVName: "new", PVC: clone, StorageClass: &storagev1.StorageClass{Provisioner: d.Provisioner}})
		require.ErrorContains(t, err, "too slow", "the reason stays on the claim")
	}
	calls, err := os.ReadFile(program + ".calls")
	require.NoError(t, err)
	require.Len(t, calls, cloneAttempts)
}
