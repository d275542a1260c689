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

// declineTime is how long this node leaves a claim to other nodes after it has rejected it.
const declineTime = 30 * time.Second

// rescheduleError is a provisioning failure that is specific to this node, so the scheduler should select another.
type rescheduleError struct{ error }

// Provision implements controller.Provisioner. It is idempotent: the volume's name is derived from the claim's UID, so
// a retry by any process finds the same volume.
func (p *provisioner) Provision(ctx context.Context, o controller.ProvisionOptions) (*corev1.PersistentVolume, controller.ProvisioningState, error) {
	pv, err := p.provision(ctx, o)
	if err == nil {
		p.recent.Set("made "+string(o.PVC.UID), nil, settleTime) // until its PV is in the cache
	}
	if !errors.As(err, new(rescheduleError)) {
		return pv, controller.ProvisioningFinished, err
	}
	p.decline(o.PVC)
	return nil, controller.ProvisioningReschedule, errors.New(p.forKubectl(err.Error()))
}

func (p *provisioner) decline(claim *corev1.PersistentVolumeClaim) {
	if p.oncePer(declineTime, "declined "+string(claim.UID)) {
		p.requeueAfter(claim, declineTime)
	}
}

func (p *provisioner) requeueAfter(claim *corev1.PersistentVolumeClaim, after time.Duration) {
	time.AfterFunc(after+time.Second, func() { p.claims.enqueue(cache.MetaObjectToName(claim).String()) })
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
		return nil, p.classifyError(ctx, o, source, reply.Code, err)
	}
	if reply.Volume != nil {
		applyReply(pv, *reply.Volume)
	}
	if request := o.PVC.Spec.Resources.Requests.Storage(); p.isStowage() && request.CmpInt64(backends.MiB) < 0 {
		p.warn(o.PVC, o.PVC.UID, "TinyRequest", fmt.Sprintf("the claim asks for %s, which is less than 1Mi; if the unit is wrong or missing, raise the request", request))
	}
	return pv, nil
}

// placeHere checks that this node can take the volume, and pins the PV to it. It runs before the volume is created, so
// that a failure leaves nothing to clean up.
func (p *provisioner) placeHere(ctx context.Context, o controller.ProvisionOptions, pv *corev1.PersistentVolume, source *dataSource) error {
	node, err := p.ownNode(ctx)
	if err != nil {
		return err
	}
	if err := p.checkAvailableFor(o.StorageClass.Provisioner); err != nil && source.hasNode() {
		return errors.New(p.forKubectl("a clone is made on its source's node, but " + err.Error()))
	} else if err != nil {
		return rescheduleError{err}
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

// placeShared restricts a PV to the nodes that have the pool, and passes the selected node and its zone to the driver.
func (p *provisioner) placeShared(ctx context.Context, o controller.ProvisionOptions, pv *corev1.PersistentVolume, options map[string]string) error {
	requireLabels(pv, p.nodes)
	if !p.isStowage() || o.SelectedNodeName == "" {
		return nil
	}
	node, err := p.Client.CoreV1().Nodes().Get(ctx, o.SelectedNodeName, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return rescheduleError{err}
	case err != nil:
		return fmt.Errorf("looking up the selected node: %w", err)
	case !p.nodes.Match(node.Labels) && p.installer.kind.Zoned:
		// The selected node's zone may have no node with the pool, and the disk would be unusable there. For a pool
		// without zones, the PV's node affinity is enough to move the pod.
		return rescheduleError{fmt.Errorf("node %s lacks the labels %s, which pool %q lists under nodes; give the pod that nodeSelector", node.Name, labelText(p.nodes), p.pool.Name)}
	}
	options[flex.NodeKey], options[flex.ZoneKey] = node.Name, node.Labels[corev1.LabelTopologyZone]
	return nil
}

// classifyError wraps the driver's error in a rescheduleError if another node might succeed.
func (p *provisioner) classifyError(ctx context.Context, o controller.ProvisionOptions, source *dataSource, code flex.Code, err error) error {
	switch {
	case !p.isNodeLocal() || ctx.Err() != nil:
		return err
	case source != nil:
		// A static PV does not record its node, so a clone of it is rescheduled until some node finds the source.
		if code != flex.NotFound || source.hasNode() {
			return err
		}
	case code != flex.NoSpace && code != flex.Unavailable && code != flex.Internal:
		return err
	}
	p.withhold(ctx, o.StorageClass.Name, requestOf(o.PVC))
	return rescheduleError{fmt.Errorf("on node %s, %w", p.Node, err)}
}

func hasNode(pv *corev1.PersistentVolume) bool {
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
