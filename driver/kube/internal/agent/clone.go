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

// dataSource is the volume or snapshot that a new volume is cloned from.
type dataSource struct {
	// option is the provision verb's option that takes name: fromVolume or fromSnapshot.
	option, name string

	// node is the node that holds the source, in a node-local pool. It is empty for a static PV.
	node string
}

func (s *dataSource) hasNode() bool { return s != nil && s.node != "" }

// sourceOf resolves a claim's dataSource, and returns nil if it has none. The source must be in the claim's own
// namespace, so that users can copy only data that they can already read.
func (p *provisioner) sourceOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*dataSource, error) {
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

// claimSource resolves a source claim to its volume. The claim and its PV must refer to each other, since anyone can
// write a PV's name into a claim.
func (p *provisioner) claimSource(ctx context.Context, namespace, name string) (*dataSource, error) {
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
	return &dataSource{option: "fromVolume", name: pvsource.VolumeOf(pv), node: pv.Annotations[NodeAnnotation]}, nil
}

func (p *provisioner) clone(ctx context.Context, claim *corev1.PersistentVolumeClaim, source *dataSource, options map[string]string) (flex.Reply, error) {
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
		p.refusedClones.add(claim.UID, err)
	}
	return reply, err
}

// cloneAttempts limits how often a clone is attempted when the driver refuses it as Invalid. Each attempt may read the
// source for a while, or freeze it.
const cloneAttempts = 3

// refusals records the driver's refusals of clones, by claim. They are forgotten when the process restarts, as it does
// when a pool's configuration changes.
type refusals struct {
	mutex   sync.Mutex
	byClaim map[types.UID][]error
}

func (r *refusals) add(claim types.UID, err error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.byClaim == nil {
		r.byClaim = map[types.UID][]error{}
	}
	r.byClaim[claim] = append(r.byClaim[claim], err)
}

// check returns the last refusal once a claim has used up its attempts, so that the reason keeps appearing in the
// claim's events.
func (r *refusals) check(claim types.UID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if refused := r.byClaim[claim]; len(refused) >= cloneAttempts {
		return fmt.Errorf("this clone is not tried again until its claim is re-created: %w", refused[len(refused)-1])
	}
	return nil
}
