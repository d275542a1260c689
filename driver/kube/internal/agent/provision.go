package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"stowage/backends"
	"stowage/driver/flex"
)

// declineTime is how long this node leaves to others a claim that it has handed back.
const declineTime = 30 * time.Second

// handBack is a failure that another node may not have.
type handBack struct{ error }

// Provision implements controller.Provisioner. The volume's name follows from
// the claim, so a repeat, from any process, finds the same volume.
func (p *provisioner) Provision(ctx context.Context, o controller.ProvisionOptions) (*corev1.PersistentVolume, controller.ProvisioningState, error) {
	pv, err := p.provision(ctx, o)
	if err == nil {
		p.recent.Set("made "+string(o.PVC.UID), nil, settleTime) // until its PV is in the cache
	}
	if !errors.As(err, new(handBack)) {
		return pv, controller.ProvisioningFinished, err
	}
	p.decline(o.PVC)
	return nil, controller.ProvisioningReschedule, errors.New(p.advise(err.Error()))
}

func (p *provisioner) decline(claim *corev1.PersistentVolumeClaim) {
	if p.isFirstIn(declineTime, "declined "+string(claim.UID)) {
		p.lookAgain(claim, declineTime)
	}
}

func (p *provisioner) lookAgain(claim *corev1.PersistentVolumeClaim, after time.Duration) {
	time.AfterFunc(after+time.Second, func() { p.claims.offer(cache.MetaObjectToName(claim).String()) })
}

func (p *provisioner) provision(ctx context.Context, o controller.ProvisionOptions) (*corev1.PersistentVolume, error) {
	options, err := p.provisionOptions(o)
	if err = cmp.Or(p.checkCSI(o.StorageClass.Provisioner), err); err != nil {
		return nil, err
	}
	source, err := p.sourceOf(ctx, o.PVC)
	if err != nil {
		return nil, err
	}
	pv := newVolume(p.FlexName, o)
	if p.isShared() {
		err = p.placeShared(ctx, o, pv, options)
	} else {
		err = p.placeHere(ctx, o, pv, source)
	}
	if err != nil {
		return nil, err
	}
	var reply flex.Reply
	if source != nil {
		reply, err = p.clone(ctx, o.PVC, source, options)
	} else {
		reply, err = p.callWith(ctx, "provision", options)
	}
	if p.isNodeLocal() {
		p.noteSpaceChanged()
	}
	if err != nil {
		return nil, p.blame(ctx, o, source, reply.Code, err)
	}
	if reply.Volume != nil {
		fillIn(pv, *reply.Volume)
	}
	if request := o.PVC.Spec.Resources.Requests.Storage(); p.isStowage() && request.CmpInt64(backends.MiB) < 0 {
		p.warn(o.PVC, o.PVC.UID, "TinyRequest", fmt.Sprintf("the claim asks for %s, which is less than 1Mi; if the unit is wrong or missing, raise the request", request))
	}
	return pv, nil
}

// placeHere ties a PV to this node. It comes before the volume exists, so that a failure leaves nothing.
func (p *provisioner) placeHere(ctx context.Context, o controller.ProvisionOptions, pv *corev1.PersistentVolume, source *source) error {
	node, err := p.ownNode(ctx)
	if err != nil {
		return err
	}
	if err := p.checkOpenTo(o.StorageClass.Provisioner); err != nil && source.isPlaced() {
		return errors.New(p.advise("a clone is made on its source's node, but " + err.Error()))
	} else if err != nil {
		return handBack{err}
	}
	if source == nil {
		if err := p.checkPodFits(ctx, o.PVC); err != nil {
			return err
		}
	}
	pv.Annotations[NodeAnnotation] = p.Node
	requireLabels(pv, map[string]string{corev1.LabelHostname: node.Labels[corev1.LabelHostname]})
	return nil
}

// placeShared keeps a PV to the nodes that have the pool, and tells the driver the node and the zone of its pod.
func (p *provisioner) placeShared(ctx context.Context, o controller.ProvisionOptions, pv *corev1.PersistentVolume, options map[string]string) error {
	requireLabels(pv, p.nodes)
	if !p.isStowage() || o.SelectedNodeName == "" {
		return nil
	}
	node, err := p.Client.CoreV1().Nodes().Get(ctx, o.SelectedNodeName, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return handBack{err}
	case err != nil:
		return fmt.Errorf("looking up the selected node: %w", err)
	case !p.nodes.Match(node.Labels) && p.installer.kind.Zoned:
		// Its zone may have no node with the pool. Without zones, the PV's affinity moves the pod.
		return handBack{fmt.Errorf("node %s lacks the labels %s, which pool %q lists under nodes; give the pod that nodeSelector", node.Name, labelText(p.nodes), p.pool.Name)}
	}
	options[flex.NodeKey], options[flex.ZoneKey] = node.Name, node.Labels[corev1.LabelTopologyZone]
	return nil
}

// blame hands the claim back if the driver's failure is this node's, and not the claim's.
func (p *provisioner) blame(ctx context.Context, o controller.ProvisionOptions, source *source, code flex.Code, err error) error {
	switch {
	case !p.isNodeLocal() || ctx.Err() != nil:
		return err
	case source != nil:
		// A static PV does not say which node has it, so its clone tries one after another.
		if code != flex.NotFound || source.isPlaced() {
			return err
		}
	case code != flex.NoSpace && code != flex.Unavailable && code != flex.Internal:
		return err
	}
	p.withhold(ctx, o.StorageClass.Name, requestOf(o.PVC))
	return handBack{fmt.Errorf("on node %s, %w", p.Node, err)}
}

func isPlaced(pv *corev1.PersistentVolume) bool {
	return pv != nil && pv.Annotations[NodeAnnotation] != ""
}

// ownNode returns this node, which has the label by which a PV can be tied to it.
func (a *agent) ownNode(ctx context.Context) (*corev1.Node, error) {
	node, err := a.Client.CoreV1().Nodes().Get(ctx, a.Node, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("looking up this node: %w", err)
	}
	if node.Labels[corev1.LabelHostname] == "" {
		return nil, fmt.Errorf("node %s has no label %s, so no volume can be tied to it; restore the label", a.Node, corev1.LabelHostname)
	}
	return node, nil
}
