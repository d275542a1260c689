package agent

import (
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"stowage/backends"
	"stowage/driver/flex"
)

func withSource(t *testing.T, script string) fixture {
	source := newClaim("source", "8Mi")
	source.Spec.VolumeName = "pv"
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
	pv.Spec.ClaimRef, pv.Spec.FlexVolume = &corev1.ObjectReference{UID: source.UID}, &corev1.FlexPersistentVolumeSource{Driver: "stowage/p"}
	return newFixture(t, backends.OneNode, script, source, pv)
}

func newClone(name string) *corev1.PersistentVolumeClaim {
	clone := newClaim(name, "8Mi")
	clone.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "source"}
	return clone
}

func TestACloneThatTheDriverCallsImpossibleIsNotTriedForEver(t *testing.T) {
	f := withSource(t, failing(flex.Invalid))
	for range 2 * cloneAttempts {
		_, _, err := f.provisionClaim(newClone("clone"))
		require.ErrorContains(t, err, "as it was told", "the reason stays on the claim")
	}
	require.Len(t, f.calls(), cloneAttempts)
}

func TestSlowClonesLeaveWorkersForOtherClaims(t *testing.T) {
	f := withSource(t, `case "$2" in *fromVolume*) until [ -e "$0.go" ]; do sleep 0.01; done; esac; `+succeeding)
	var clones sync.WaitGroup
	for n := range cloneWorkers {
		clones.Go(func() { _, _, _ = f.provisionClaim(newClone(fmt.Sprint("slow-", n))) })
	}
	require.Eventually(t, func() bool { return len(f.calls()) == cloneWorkers }, time.Minute, time.Millisecond)
	_, _, err := f.provisionClaim(newClone("one-more"))
	require.ErrorContains(t, err, "waits its turn")
	_, _, err = f.provisionClaim(newClaim("plain", "8Mi"))
	require.NoError(t, err)

	require.NoError(t, os.WriteFile(f.Executable+".go", nil, 0o600))
	clones.Wait()
	_, _, err = f.provisionClaim(newClone("one-more"))
	require.NoError(t, err)
}
