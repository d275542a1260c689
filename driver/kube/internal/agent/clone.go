package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"stowage/driver/flex"
	"stowage/driver/kube/internal/pvsource"
	"stowage/driver/kube/internal/snapshotapi"
)

// source is the volume or the snapshot that a new volume is a copy of.
type source struct {
	// option of provision takes name.
	option, name string

	// node has it, in a node-local pool. It is empty for a PV that was written by hand.
	node string
}

func (s *source) isPlaced() bool { return s != nil && s.node != "" }

// sourceOf is nil for a claim that is to be empty. Only an object in the claim's own
// namespace leads to a source, so its author can copy only what is theirs already.
func (p *provisioner) sourceOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*source, error) {
	ref := claim.Spec.DataSourceRef
	if old := claim.Spec.DataSource; ref == nil && old != nil {
		ref = &corev1.TypedObjectReference{APIGroup: old.APIGroup, Kind: old.Kind, Name: old.Name}
	}
	if ref == nil {
		return nil, nil
	}
	switch kind := (schema.GroupKind{Group: ptr.Deref(ref.APIGroup, ""), Kind: ref.Kind}); {
	case !p.isStowage():
		return nil, errors.New("this driver cannot fill a volume from a dataSource, and it would be empty; remove dataSource")
	case cmp.Or(ptr.Deref(ref.Namespace, ""), claim.Namespace) != claim.Namespace:
	case kind == schema.GroupKind{Kind: "PersistentVolumeClaim"}:
		return p.claimSource(ctx, claim.Namespace, ref.Name)
	case kind == schema.GroupKind{Group: snapshotapi.Group, Kind: "VolumeSnapshot"}:
		return p.snapshotSource(ctx, claim.Namespace, ref.Name)
	}
	return nil, errors.New("only another claim in the same namespace can be a dataSource or, with CSI, a VolumeSnapshot there; name one, or remove dataSource")
}

// claimSource goes by the bond between a claim and its PV.
func (p *provisioner) claimSource(ctx context.Context, namespace, name string) (*source, error) {
	claim, err := p.Client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("looking up the dataSource: %w", err)
	}
	notBound := fmt.Errorf("the dataSource, claim %s, has no volume yet; start a pod on it", name)
	if claim.Spec.VolumeName == "" {
		return nil, notBound
	}
	pv, err := p.Client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	switch {
	case err != nil:
		return nil, fmt.Errorf("looking up the volume of the dataSource: %w", err)
	case pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID:
		return nil, notBound
	case !p.isDriverOf(pv):
		return nil, fmt.Errorf("the dataSource, claim %s, is not in the pool %s; give the clone the same StorageClass", name, p.pool.Name)
	}
	return &source{option: "fromVolume", name: driverName(pv), node: pv.Annotations[NodeAnnotation]}, nil
}

func (p *provisioner) clone(ctx context.Context, claim *corev1.PersistentVolumeClaim, source *source, options map[string]string) (flex.Reply, error) {
	if err := p.refusedClones.check(claim.UID); err != nil {
		return flex.Reply{}, err
	}
	defer p.clones.Add(-1)
	if p.clones.Add(1) > cloneWorkers {
		return flex.Reply{}, fmt.Errorf("%d other clones are being made in this pool, so this one waits its turn", cloneWorkers)
	}
	options[source.option] = source.name
	reply, err := p.callWith(ctx, "provision", options)
	if reply.Code == flex.Invalid {
		p.refusedClones.note(claim.UID, err)
	}
	return reply, err
}

// driverName is what the driver calls the volume of one of Stowage's PVs.
func driverName(pv *corev1.PersistentVolume) string {
	s, _ := pvsource.Of(pv)
	return s.Volume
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
