package agent

import (
	"context"
	"errors"
	"fmt"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"stowage/driver/flex"
)

// sourceOf returns the PV that a claim is to be a clone of, or nil if it is to
// be empty. Only the bond between a PV and a claim in the same namespace leads
// to one, so a claim's author can copy only what their pods could mount.
func (p *provisioner) sourceOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*corev1.PersistentVolume, error) {
	ref := claim.Spec.DataSourceRef
	if old := claim.Spec.DataSource; ref == nil && old != nil {
		ref = &corev1.TypedObjectReference{APIGroup: old.APIGroup, Kind: old.Kind, Name: old.Name}
	}
	switch {
	case ref == nil:
		return nil, nil
	case !p.isStowage():
		return nil, errors.New("this driver cannot fill a volume from a dataSource, and it would be empty; remove dataSource")
	case ref.Kind != "PersistentVolumeClaim" || ref.APIGroup != nil && *ref.APIGroup != "" || ref.Namespace != nil && *ref.Namespace != "" && *ref.Namespace != claim.Namespace:
		return nil, errors.New("only another claim in the same namespace can be a dataSource; name one, or remove dataSource")
	}
	source, err := p.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("looking up the dataSource: %w", err)
	}
	notBound := fmt.Errorf("the dataSource, claim %s, has no volume yet; start a pod on it", ref.Name)
	if source.Spec.VolumeName == "" {
		return nil, notBound
	}
	pv, err := p.Client.CoreV1().PersistentVolumes().Get(ctx, source.Spec.VolumeName, metav1.GetOptions{})
	switch {
	case err != nil:
		return nil, fmt.Errorf("looking up the volume of the dataSource: %w", err)
	case pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != source.UID:
		return nil, notBound
	case pv.Spec.FlexVolume == nil || pv.Spec.FlexVolume.Driver != p.FlexName:
		return nil, fmt.Errorf("the dataSource, claim %s, is not in the pool %s; give the clone the same StorageClass", ref.Name, p.pool.Name)
	}
	return pv, nil
}

func (p *provisioner) clone(ctx context.Context, claim *corev1.PersistentVolumeClaim, source *corev1.PersistentVolume, options map[string]string) (flex.Reply, error) {
	if err := p.refusedClones.check(claim.UID); err != nil {
		return flex.Reply{}, err
	}
	defer p.clones.Add(-1)
	if p.clones.Add(1) > cloneWorkers {
		return flex.Reply{}, fmt.Errorf("%d other clones are being made in this pool, so this one waits its turn", cloneWorkers)
	}
	options["fromVolume"] = driverName(source)
	reply, err := p.callWith(ctx, "provision", options)
	if reply.Code == flex.Invalid {
		p.refusedClones.note(claim.UID, err)
	}
	return reply, err
}

// driverName is what the driver calls a PV's volume.
func driverName(pv *corev1.PersistentVolume) string {
	if existing := pv.Spec.FlexVolume.Options["existing"]; existing != "" {
		return "existing:" + existing
	}
	return pv.Name
}

// cloneAttempts is how often the driver is asked for a clone that it calls
// impossible. Each attempt may read the source for a while, or freeze it.
const cloneAttempts = 3

// refusals remembers those clones, until this process ends, as it does when a pool changes.
type refusals struct {
	mutex   sync.Mutex
	byClaim map[types.UID][]error
}

func (r *refusals) note(claim types.UID, err error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.byClaim == nil {
		r.byClaim = map[types.UID][]error{}
	}
	r.byClaim[claim] = append(r.byClaim[claim], err)
}

// check repeats the last refusal of a claim that has had its attempts, so that the reason stays on the claim.
func (r *refusals) check(claim types.UID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if refused := r.byClaim[claim]; len(refused) >= cloneAttempts {
		return fmt.Errorf("this clone is not tried again until its claim is made anew: %w", refused[len(refused)-1])
	}
	return nil
}
