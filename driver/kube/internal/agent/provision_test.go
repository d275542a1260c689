package agent

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/pool"
)

func requiredLabels(pv *corev1.PersistentVolume) map[string]string {
	labels := map[string]string{}
	for _, r := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions {
		labels[r.Key] = r.Values[0]
	}
	return labels
}

func TestAPVIsTiedToWhereItsVolumeCanBeReached(t *testing.T) {
	for reach, want := range map[backends.AccessScope]map[string]string{backends.OwnNode: {corev1.LabelHostname: "host1"}, backends.OneNode: {"disk": "nvme"}} {
		f := newFixture(t, reach, succeeding)
		f.nodes = pool.Labels{"disk": "nvme"}
		pv, _, err := f.provisionClaim(newClaim("data", "10M"))
		require.NoError(t, err)
		require.Equal(t, want, requiredLabels(pv))
		require.Equal(t, "pvc-data.p 16Mi", pv.Name+" "+pv.Spec.Capacity.Storage().String())
	}
}

func TestOnlyAFailureOfTheNodeSendsAClaimElsewhere(t *testing.T) {
	for code, isNodes := range map[flex.Code]bool{flex.NoSpace: true, flex.Unavailable: true, flex.Internal: true, flex.Invalid: false, flex.Conflict: false} {
		f := newFixture(t, backends.OwnNode, failing(code))
		_, state, err := f.provisionClaim(newClaim("data", "8Mi"))
		require.ErrorContains(t, err, "as it was told")
		require.Equal(t, isNodes, state == controller.ProvisioningReschedule, code)
		if isNodes {
			require.Equal(t, "100Mi 7Mi", f.published()["class"], "the scheduler must not choose this node again, but smaller claims still can")
		}
	}
}

func TestAPoolThatIsNotOpenHereMakesNothingAndOffersNothing(t *testing.T) {
	for cause, change := range map[string]func(*state){
		"its root was":     func(s *state) { s.installErr = errors.New("its root was") },
		"read-only":        func(s *state) { s.diskErr = errors.New("read-only") },
		"lacks the labels": func(s *state) { s.selected = false },
	} {
		f := newFixture(t, backends.OwnNode, succeeding)
		require.NoError(t, f.publish(t.Context(), false))
		require.Len(t, f.published(), 1)
		f.update(change)
		_, state, err := f.provisionClaim(newClaim("data", "8Mi"))
		require.ErrorContains(t, err, cause)
		require.Equal(t, controller.ProvisioningReschedule, state)
		require.Empty(t, f.calls())
		require.NoError(t, f.publish(t.Context(), false))
		require.Empty(t, f.published())
	}
}

func TestPoolsOnOneFilesystemShareItsSpace(t *testing.T) {
	f := newStoppedFixture(t, backends.OwnNode, succeeding)
	other := f.addPool(Driver{Provisioner: "stowage-q"})
	other.pool, other.state = &flex.Pool{Name: "q", Reach: backends.OwnNode}, f.state
	f.startInformers()
	require.NoError(t, f.publish(t.Context(), false))
	require.Equal(t, map[string]string{"class": "50Mi 100Mi"}, f.published())
}

func TestAClassIsReadAsPeopleWriteIt(t *testing.T) {
	for _, c := range []struct {
		parameters    map[string]string
		want, refusal string
	}{
		{parameters: map[string]string{"csi.storage.k8s.io/fstype": "xfs"}, want: `"kubernetes.io/fsType":"xfs"`},
		{parameters: map[string]string{"csi.storage.k8s.io/fsType": "xfs", "kubernetes.io/fsType": "XFS"}, want: `"kubernetes.io/fsType":"XFS"`},
		{parameters: map[string]string{"size": "", "csi.storage.k8s.io/provisioner-secret-name": ""}, want: `"requestMiB":"8"}`},
		{parameters: map[string]string{"csi.storage.k8s.io/fstype": "xfs", "kubernetes.io/fsType": "ext4"}, refusal: "twice"},
		{parameters: map[string]string{"csi.storage.k8s.io/node-stage-secret-name": "s"}, refusal: "the Secret stowage-POOL"},
		{parameters: map[string]string{"ephemeral": "False"}, want: `"requestMiB":"8"}`},
		{parameters: map[string]string{"ephemeral": "true"}, refusal: "generic ephemeral volume"},
		{parameters: map[string]string{"fromSnapshot": "monday"}, refusal: "cannot be a parameter"},
	} {
		f := newFixture(t, backends.OwnNode, succeeding)
		f.class.Parameters = c.parameters
		claim := newClaim("data", "8Mi")
		claim.Spec.Selector = &metav1.LabelSelector{}
		if _, _, err := f.provisionClaim(claim); c.refusal != "" {
			require.ErrorContains(t, err, c.refusal)
			require.Empty(t, f.calls())
		} else {
			require.NoError(t, err)
			require.Contains(t, f.calls()[0], c.want)
		}
	}
}

func TestTheDriverGetsOnlyTheAnnotationsThatStorageReads(t *testing.T) {
	f := newFixture(t, backends.OneNode, succeeding)
	claim := newClaim("data", "8Mi")
	claim.Annotations = map[string]string{"px/secure": "true", "example.com/note": "long"}
	_, _, err := f.provisionClaim(claim)
	require.NoError(t, err)
	require.Contains(t, f.calls()[0], `"kubernetes.io/claim.annotation/px/secure":"true"`)
	require.NotContains(t, f.calls()[0], "note")
}

func TestAMistypedSizeIsNamed(t *testing.T) {
	f := newFixture(t, backends.OwnNode, succeeding)
	_, _, err := f.provisionClaim(newClaim("huge", "1e30"))
	require.ErrorContains(t, err, "more than any volume can have")
	_, _, err = f.provisionClaim(newClaim("tiny", "100m"))
	require.NoError(t, err)
	require.Contains(t, <-f.events.Events, "the claim asks for 100m, which is less than 1Mi")
}

func TestAClaimIsHandedBackIfItsPodsClaimsDoNotFitTogether(t *testing.T) {
	a, b, alone := newClaim("app-a", "60Mi"), newClaim("app-b", "60Mi"), newClaim("alone", "60Mi")
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "app", Namespace: "shop"}}
	pod.Spec.Volumes = []corev1.Volume{
		{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: a.Name}}},
		{Name: "b", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}},
	}
	f := newFixture(t, backends.OwnNode, succeeding, a, b, alone, pod)
	_, outcome, err := f.provisionClaim(a)
	require.ErrorContains(t, err, "the 2 claims of pod app need 120Mi together, and node node1 has only 100Mi")
	require.Equal(t, controller.ProvisioningReschedule, outcome)
	_, _, err = f.provisionClaim(alone)
	require.NoError(t, err)

	f.update(func(s *state) { s.space.Largest = backends.MaxSize })
	_, _, err = f.provisionClaim(a)
	require.NoError(t, err, "a pool that overcommits has room for both")
}

func TestAVolumeIsDeletedOnlyIfItsPVStillSaysSo(t *testing.T) {
	for policy, calls := range map[corev1.PersistentVolumeReclaimPolicy]int{corev1.PersistentVolumeReclaimDelete: 1, corev1.PersistentVolumeReclaimRetain: 0} {
		stale := newVolume("stowage/p", controller.ProvisionOptions{PVName: "pv", PVC: newClaim("data", "8Mi"), StorageClass: newFixture(t, backends.OwnNode, "").class})
		stale.Status.Phase = corev1.VolumeReleased
		current := stale.DeepCopy()
		current.Spec.PersistentVolumeReclaimPolicy = policy
		f := newFixture(t, backends.OwnNode, succeeding, current)
		require.Equal(t, calls == 1, f.Delete(t.Context(), stale) == nil)
		require.Len(t, f.calls(), calls)
	}
}

func TestOnlyAVolumesOwnNodeDeletesIt(t *testing.T) {
	f := newFixture(t, backends.OwnNode, failing(flex.NotFound))
	for node, want := range map[string]bool{"node1": true, "node2": false, "": false} {
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{ProvisionedByAnnotation: f.Provisioner, NodeAnnotation: node}}}
		pv.Status.Phase = corev1.VolumeReleased
		require.Equal(t, want, f.ShouldDelete(t.Context(), pv), node)
	}
}
