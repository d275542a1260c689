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
)

// binding is what a volume's labels say of its claim.
type binding struct {
	claim     string
	singlePod bool
}

// keepBindings follows the pool's bound PVs. It tells the driver when one gets
// another claim, and corrects the sizes of one whose growth has failed.
func (p *provisioner) keepBindings(ctx context.Context) {
	if !cache.WaitForCacheSync(ctx.Done(), p.caches.synced) {
		return
	}
	// What has been dealt with: each PV's binding, and the version of its claim.
	told, checked := map[types.UID]binding{}, map[types.UID]string{}
	for ctx.Err() == nil {
		sleep(ctx, housekeepingPeriod, p.rebind)
		sleep(ctx, settleTime, nil)
		if s := p.now(); s.executable == "" || s.diskErr != nil || !p.isNodeLocal() && !p.leading.Load() {
			continue
		}
		bound := slices.DeleteFunc(allCached[corev1.PersistentVolume](p.caches.volumes), func(pv *corev1.PersistentVolume) bool {
			return p.poolOfVolume(pv) != p || pv.Status.Phase != corev1.VolumeBound || pv.Spec.ClaimRef == nil || !p.isDriverOf(pv)
		})
		told, checked = p.tellBindings(ctx, bound, told), p.checkSizes(ctx, bound, checked)
	}
}

func bindingOf(pv *corev1.PersistentVolume) binding {
	return binding{pv.Spec.ClaimRef.Namespace + "/" + pv.Spec.ClaimRef.Name, slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOncePod)}
}

// tellBindings returns the bindings that the driver now has. It asks the driver nothing unless one has changed.
func (p *provisioner) tellBindings(ctx context.Context, bound []*corev1.PersistentVolume, before map[types.UID]binding) map[types.UID]binding {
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
	told := map[types.UID]binding{}
	for _, pv := range bound {
		want := bindingOf(pv)
		// A PV that was written by hand may be of another node's volume.
		// And a volume that was made by hand gets no claim without need, or it would count as an orphan once its PV is gone.
		if has, isHere := stored[driverName(pv)]; isHere && has != want && (has.claim != "" || want.singlePod) {
			reply, err := p.call(ctx, "bind", "-o=json", "--single-pod="+strconv.FormatBool(want.singlePod), "--", driverName(pv), want.claim)
			if err != nil {
				p.warn(pv, pv.UID, "BindingNotRecorded", p.advise(err.Error()))
			}
			if err != nil && reply.Code != flex.Invalid { // some storage can never change a label
				continue
			}
		}
		told[pv.UID] = want
	}
	return told
}

// checkSizes returns the versions of the resized claims that it has found right.
func (p *provisioner) checkSizes(ctx context.Context, bound []*corev1.PersistentVolume, before map[types.UID]string) map[types.UID]string {
	checked := map[types.UID]string{}
	for _, pv := range bound {
		claim := p.caches.claim(bindingOf(pv).claim)
		if claim == nil || pv.Spec.CSI != nil || claim.Status.AllocatedResources == nil || p.isNodeLocal() && !isPlaced(pv) {
			continue
		}
		if before[claim.UID] != claim.ResourceVersion {
			if err := p.correctSizes(ctx, pv.Name); err != nil {
				if !apierrors.IsConflict(err) { // the change that it met wakes this loop again
					p.warn(claim, claim.UID, "VolumeResizeFailed", p.advise("its size cannot be checked against its volume's: "+err.Error()))
				}
				continue
			}
		}
		checked[claim.UID] = claim.ResourceVersion
	}
	return checked
}
