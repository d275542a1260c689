package agent

import (
	"context"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"stowage/driver/flex"
	"stowage/driver/kube/internal/pvsource"
)

// binding is what a volume's labels record about its claim: the claim's NAMESPACE/NAME, and whether it is
// ReadWriteOncePod.
type binding struct {
	claim     string
	singlePod bool
}

// reconcileBoundVolumes is the loop over the pool's bound PVs. It tells the driver when a PV is bound to a different
// claim, and corrects the sizes of a PV and claim whose expansion has failed.
func (p *provisioner) reconcileBoundVolumes(ctx context.Context) {
	if !cache.WaitForCacheSync(ctx.Done(), p.caches.synced) {
		return
	}
	// These skip repeated work. They hold each PV's recorded binding, and each checked claim's resourceVersion.
	recorded, checked := map[types.UID]binding{}, map[types.UID]string{}
	for ctx.Err() == nil {
		sleep(ctx, housekeepingPeriod, p.rebind)
		sleep(ctx, settleTime, nil)
		if s := p.currentState(); s.executable == "" || s.diskErr != nil || !p.isNodeLocal() && !p.leading.Load() {
			continue
		}
		bound := slices.DeleteFunc(allCached[corev1.PersistentVolume](p.caches.volumes), func(pv *corev1.PersistentVolume) bool {
			return p.poolOfVolume(pv) != p || pv.Status.Phase != corev1.VolumeBound || pv.Spec.ClaimRef == nil || !p.isDriverOf(pv)
		})
		recorded, checked = p.syncBindings(ctx, bound, recorded), p.checkSizes(ctx, bound, checked)
	}
}

func bindingOf(pv *corev1.PersistentVolume) binding {
	return binding{pv.Spec.ClaimRef.Namespace + "/" + pv.Spec.ClaimRef.Name, slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOncePod)}
}

// syncBindings makes each volume's labels name its PV's claim, and returns the bindings that are now recorded. It does
// not call the driver unless one differs from before.
func (p *provisioner) syncBindings(ctx context.Context, bound []*corev1.PersistentVolume, before map[types.UID]binding) map[types.UID]binding {
	if !slices.ContainsFunc(bound, func(pv *corev1.PersistentVolume) bool { return before[pv.UID] != bindingOf(pv) }) {
		return before
	}
	volumes, err := p.list(ctx)
	if err != nil && len(volumes) == 0 {
		return before // housekeeping reports it
	}
	stored := map[string]binding{}
	for _, v := range volumes {
		stored[v.Name] = binding{v.Claim, v.SinglePod}
	}
	recorded := map[types.UID]binding{}
	for _, pv := range bound {
		want := bindingOf(pv)
		// Skip a volume that is not here: a static PV may refer to another node's. Also leave a volume that was created
		// by hand without a claim, unless ReadWriteOncePod needs one. With a claim, it would be reported as an orphan
		// once its PV is gone.
		if has, isHere := stored[pvsource.VolumeOf(pv)]; isHere && has != want && (has.claim != "" || want.singlePod) {
			reply, err := p.call(ctx, "bind", "-o=json", "--single-pod="+strconv.FormatBool(want.singlePod), "--", pvsource.VolumeOf(pv), want.claim)
			if err != nil {
				p.warn(pv, pv.UID, "BindingNotRecorded", p.forKubectl(err.Error()))
			}
			if err != nil && reply.Code != flex.Invalid { // Invalid is final: some storage has immutable labels
				continue
			}
		}
		recorded[pv.UID] = want
	}
	return recorded
}

// checkSizes runs correctSizes for each FlexVolume claim that has been resized and has changed since before. It returns
// the resourceVersions of the claims that are now correct.
func (p *provisioner) checkSizes(ctx context.Context, bound []*corev1.PersistentVolume, before map[types.UID]string) map[types.UID]string {
	checked := map[types.UID]string{}
	for _, pv := range bound {
		claim := p.caches.claim(bindingOf(pv).claim)
		if claim == nil || pv.Spec.CSI != nil || claim.Status.AllocatedResources == nil || p.isNodeLocal() && !hasNode(pv) {
			continue
		}
		if before[claim.UID] != claim.ResourceVersion {
			if err := p.correctSizes(ctx, pv.Name); err != nil {
				if !apierrors.IsConflict(err) { // the conflicting update wakes this loop again
					p.warn(claim, claim.UID, "VolumeResizeFailed", p.forKubectl("its size cannot be checked against its volume's: "+err.Error()))
				}
				continue
			}
		}
		checked[claim.UID] = claim.ResourceVersion
	}
	return checked
}
