package agent

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/util"
)

const (
	// stallCheckPeriod is the interval between rounds. It is also how old a claim must be to count as stalled.
	stallCheckPeriod = 10 * time.Second

	// longWait is how long a node may make no progress on a claim or PV before a NoProgress event is recorded.
	longWait = time.Minute

	seeDoctor     = "`kubectl stowage doctor` says more"
	noReasonGiven = "if no other event says why, its agent may have no API server, and " + seeDoctor

	// NoProgress is the reason of the event for a stall whose cause is unknown. Any other warning on the object is more
	// informative.
	NoProgress = "NoProgress"
)

// reportStalled runs on one elected agent. It records an event on each claim and PV that no agent is working on, which
// would otherwise wait with no explanation.
func (a *agent) reportStalled(ctx context.Context) {
	if !cache.WaitForCacheSync(ctx.Done(), a.caches.synced) {
		return
	}
	for sleep(ctx, stallCheckPeriod, nil); ctx.Err() == nil; sleep(ctx, stallCheckPeriod, nil) {
		a.explain(ctx, a.oncePer(3*stallCheckPeriod, "bound claims"))
	}
}

func (a *agent) explain(ctx context.Context, boundToo bool) {
	s := a.newStallCheck(ctx)
	for _, claim := range allCached[corev1.PersistentVolumeClaim](a.caches.claims) {
		if claim.Spec.VolumeName != "" || claim.DeletionTimestamp != nil || time.Since(claim.CreationTimestamp.Time) < stallCheckPeriod {
			continue
		}
		s.explainClaim(claim)
	}
	for _, pv := range allCached[corev1.PersistentVolume](a.caches.volumes) {
		if isStowageProvisioner(pv.Annotations[ProvisionedByAnnotation]) {
			s.explainVolume(pv, boundToo)
		}
	}
}

func (s *stallCheck) explainClaim(claim *corev1.PersistentVolumeClaim) {
	selected := claim.Annotations[selectedNodeAnnotation]
	if reason := s.whyUnbound(claim); reason != "" {
		// Count it as a provisioning failure. No driver has been called, so the alert would otherwise not fire.
		s.metrics.operations.PersistentVolumeClaimProvisionFailedTotal.WithLabelValues(util.GetPersistentVolumeClaimClass(claim), "").Inc()
		s.warn(claim, claim.UID, "ProvisioningStalled", reason)
	} else if p := s.poolOfClaim(claim); p != nil && p.isNodeLocal() && selected != "" && s.hasLasted(longWait, "selected "+string(claim.UID)+selected) {
		s.warn(claim, claim.UID, NoProgress, fmt.Sprintf("node %s has not made the volume; %s", selected, noReasonGiven))
	}
}

func (s *stallCheck) explainVolume(pv *corev1.PersistentVolume, boundToo bool) {
	provisionerName, node, key := pv.Annotations[ProvisionedByAnnotation], pv.Annotations[NodeAnnotation], "released "+string(pv.UID)
	isRetained := pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete
	switch {
	case isRetained && pv.DeletionTimestamp != nil && slices.Contains(pv.Finalizers, Finalizer):
		s.releaseRetained(pv)
	case !isRetained && pv.Status.Phase == corev1.VolumeReleased:
		if !s.hasLasted(stallCheckPeriod/2, key) {
			return // most PVs are deleted before the next round
		}
		reason := s.whyUnserved(provisionerName, node)
		switch {
		case reason != "" && node != "":
			s.warn(pv, pv.UID, "DeletionStalled", reason+"; the data is kept meanwhile, and `kubectl stowage volumes destroy --force` removes only the PV")
		case reason != "":
			s.warn(pv, pv.UID, "DeletionStalled", reason)
		case node != "" && s.hasLasted(longWait, key):
			s.warn(pv, pv.UID, NoProgress, fmt.Sprintf("node %s has not removed the volume; %s", node, noReasonGiven))
		}
	case boundToo && pv.Status.Phase == corev1.VolumeBound && node != "" && pv.Spec.ClaimRef != nil && s.hasLeft(node):
		s.warn(pv.Spec.ClaimRef, pv.Spec.ClaimRef.UID, "NodeGone",
			fmt.Sprintf("the volume is on node %s, which has left the cluster; bring that node back or, to start again without the data, delete the claim", node))
	}
}

// releaseRetained removes the finalizer from a retained PV that is being deleted. The agent on the PV's node would do
// the same, but that node may be gone.
func (s *stallCheck) releaseRetained(pv *corev1.PersistentVolume) {
	patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q, "$deleteFromPrimitiveList/finalizers": [%q]}}`, pv.ResourceVersion, Finalizer)
	volumes := reportingVolumes{s.Client.CoreV1().PersistentVolumes(), s.agent}
	_, _ = volumes.Patch(s.ctx, pv.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}) // reportingVolumes records a failure as an event
}
