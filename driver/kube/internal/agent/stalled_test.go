package agent

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"stowage/backends"
	"stowage/driver/pool"
)

func (f fixture) said() (events []string) {
	for len(f.events.Events) > 0 {
		events = append(events, <-f.events.Events)
	}
	return events
}

func TestAClaimOnANodeWithNoAgentIsHandedBack(t *testing.T) {
	claim := newClaim("data", "8Mi")
	claim.Annotations = map[string]string{selectedNodeAnnotation: "node2"}
	f := newFixture(t, backends.OwnNode, "", claim, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node2"}})
	f.explain(t.Context(), false)
	require.Contains(t, f.said()[0], "no agent is ready on node node2")
	now, err := f.client.CoreV1().PersistentVolumeClaims(claim.Namespace).Get(t.Context(), claim.Name, metav1.GetOptions{})
	require.NoError(t, err)
	require.NotContains(t, now.Annotations, selectedNodeAnnotation)
}

func TestNothingIsConcludedFromAnAPIServerThatDoesNotAnswer(t *testing.T) {
	selected := newClaim("selected", "8Mi")
	selected.Annotations = map[string]string{selectedNodeAnnotation: "node2"}
	f := newFixture(t, backends.OwnNode, "", selected, newClaim("other", "8Mi"))
	f.client.Lock()
	f.client.PrependReactor("*", "*", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, errors.New("no") })
	f.client.Unlock()
	f.explain(t.Context(), true)
	require.Empty(t, f.said())
}

func TestAClaimThatOnlyWaitsForItsPodIsLeftInPeace(t *testing.T) {
	f := newFixture(t, backends.OwnNode, "", newClaim("data", "8Mi"))
	require.NoError(t, f.publish(t.Context(), false))
	f.explain(t.Context(), true)
	require.Empty(t, f.said())
}

func TestASharedPoolThatNoNodeServesIsNamedOnce(t *testing.T) {
	f := newFixture(t, backends.OneNode, "", newClaim("data", "8Mi"))
	f.nodes = pool.Labels{"ceph": "client"}
	f.explain(t.Context(), false)
	f.explain(t.Context(), false)
	output := f.said()
	require.Len(t, output, 1)
	require.Contains(t, output[0], `no node can serve the pool "p", which needs the labels ceph=client`)
}

func TestABoundClaimIsToldThatItsNodeHasLeft(t *testing.T) {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv", Annotations: map[string]string{ProvisionedByAnnotation: "stowage-p", NodeAnnotation: "node2"}}}
	pv.Spec.ClaimRef, pv.Status.Phase = &corev1.ObjectReference{Name: "data"}, corev1.VolumeBound
	f := newFixture(t, backends.OwnNode, "", pv)
	f.explain(t.Context(), true)
	require.Contains(t, f.said()[0], "the volume is on node node2, which has left the cluster")
}

func TestAClaimsStatusIsCorrectedOnlyWhereItIsWrong(t *testing.T) {
	const has = 32 * backends.MiB
	for _, c := range []struct{ capacity, allocated, wanted, want string }{
		{"32Mi", "32Gi", "32Gi", "32Mi 32Gi NodeResizeInProgress"}, // it may yet be met
		{"32Mi", "32Gi", "64Mi", "32Mi 64Mi NodeResizePending"},    // it has been lowered
		{"32Gi", "32Gi", "32Gi", "32Mi 32Gi NodeResizePending"},    // the kubelet was told that it is done
		{"32Mi", "32Gi", "32Mi", "32Mi 32Mi "},
	} {
		s := corev1.PersistentVolumeClaimStatus{
			Capacity:                  corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(c.capacity)},
			AllocatedResources:        corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(c.allocated)},
			AllocatedResourceStatuses: map[corev1.ResourceName]corev1.ClaimResourceStatus{corev1.ResourceStorage: corev1.PersistentVolumeClaimNodeResizeInProgress},
		}
		correctStatus(&s, has, resource.MustParse(c.wanted))
		require.Equal(t, c.want, s.Capacity.Storage().String()+" "+s.AllocatedResources.Storage().String()+" "+string(s.AllocatedResourceStatuses[corev1.ResourceStorage]))
	}
}

func TestARetainedPVOfANodeThatIsGoneCanBeDeleted(t *testing.T) {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{
		Name: "pv", Annotations: map[string]string{ProvisionedByAnnotation: "stowage-p", NodeAnnotation: "node2"},
		Finalizers: []string{Finalizer, "example.com/other"}, DeletionTimestamp: new(metav1.Now()),
	}}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	f := newFixture(t, backends.OwnNode, "", pv)
	f.explain(t.Context(), false)
	now, err := f.client.CoreV1().PersistentVolumes().Get(t.Context(), pv.Name, metav1.GetOptions{})
	require.NoError(t, err)
	require.Equal(t, []string{"example.com/other"}, now.Finalizers)
}
