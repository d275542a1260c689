package provisioner

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/util"

	"stowage/backends"
	"stowage/driver/flex"
)

// Provision implements controller.Provisioner. The volume's name follows from
// the claim, so a repeat, from any process, finds the same volume.
func (p *provisioner) Provision(ctx context.Context, o controller.ProvisionOptions) (*corev1.PersistentVolume, controller.ProvisioningState, error) {
	d := p.driverNamed(o.StorageClass.Provisioner)
	if err := d.checkClaim(o); err != nil {
		return nil, controller.ProvisioningFinished, err
	}
	source, err := p.sourceOf(ctx, d, o.PVC)
	if err != nil {
		return nil, controller.ProvisioningFinished, err
	}
	pv := newVolume(d, o)
	if d.isNodeLocal() {
		// Before the volume exists, so that a failure leaves nothing.
		_, hostname, err := p.ownNode(ctx)
		if err != nil {
			return nil, controller.ProvisioningNoChange, err
		}
		pv.Annotations[NodeAnnotation] = p.Node
		requireLabels(pv, map[string]string{corev1.LabelHostname: hostname})
		defer p.noteSpaceChanged()
	}

	options := d.provisionOptions(o)
	if source != nil {
		options["fromVolume"] = driverName(source)
	}
	if d.pool != nil && !d.isNodeLocal() && o.SelectedNodeName != "" {
		node, err := p.Client.CoreV1().Nodes().Get(ctx, o.SelectedNodeName, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil, controller.ProvisioningReschedule, err
		} else if err != nil {
			return nil, controller.ProvisioningNoChange, fmt.Errorf("looking up the selected node: %w", err)
		}
		options[flex.ZoneKey] = node.Labels[corev1.LabelTopologyZone]
	}
	if err := p.refusedClones.check(o.PVC.UID); err != nil {
		return nil, controller.ProvisioningFinished, err
	}
	reply, err := d.callWith(ctx, "provision", options)
	if source != nil && reply.Code == flex.Invalid {
		p.refusedClones.note(o.PVC.UID, err)
	}
	switch {
	// A static PV does not say which node has it, so its clone tries one after another.
	case d.isNodeLocal() && (source == nil && reply.Code == flex.NoSpace || source != nil && reply.Code == flex.NotFound && source.Annotations[NodeAnnotation] == ""):
		p.tooLarge.add(o.PVC.UID)
		return nil, controller.ProvisioningReschedule, fmt.Errorf("on node %s, %w", p.Node, err)
	case err != nil:
		return nil, controller.ProvisioningFinished, err
	case reply.Volume != nil:
		describe(pv, *reply.Volume)
	}
	return pv, controller.ProvisioningFinished, nil
}

// ownNode returns this node, and the label by which a PV can be tied to it.
func (p *provisioner) ownNode(ctx context.Context) (node *corev1.Node, hostname string, err error) {
	if node, err = p.Client.CoreV1().Nodes().Get(ctx, p.Node, metav1.GetOptions{}); err != nil {
		return nil, "", fmt.Errorf("looking up this node: %w", err)
	}
	if hostname = node.Labels[corev1.LabelHostname]; hostname == "" {
		return nil, "", fmt.Errorf("node %s has no label %s, so no volume can be tied to it; restore the label", p.Node, corev1.LabelHostname)
	}
	return node, hostname, nil
}

// checkClaim refuses what would otherwise be silently dropped.
func (d *Driver) checkClaim(o controller.ProvisionOptions) error {
	spec := o.PVC.Spec
	switch {
	case d.pool == nil:
		return nil
	case spec.Selector != nil:
		return errors.New("a claim with a selector can only bind to a volume that exists; remove selector")
	case spec.VolumeAttributesClassName != nil && *spec.VolumeAttributesClassName != "":
		return errors.New("only CSI drivers have attribute classes; remove volumeAttributesClassName")
	case len(o.StorageClass.MountOptions) > 0:
		return errors.New("the kubelet would not start a pod on a FlexVolume with mountOptions; remove them from the StorageClass")
	}
	for key := range o.StorageClass.Parameters {
		if err := CheckParameter(key); err != nil {
			return err
		}
	}
	return nil
}

// CheckParameter refuses, in a StorageClass for Stowage, a key that is the
// claim's or the pod's to set. The driver checks the others.
func CheckParameter(key string) error {
	if _, err := flex.CommonOptions().Find(key); err == nil || strings.HasPrefix(key, "kubernetes.io/") && key != "kubernetes.io/fsType" {
		return fmt.Errorf("%s comes from each claim or pod, and cannot be a parameter of the StorageClass; remove it", backends.Quote(key))
	}
	return nil
}

func (d *Driver) provisionOptions(o controller.ProvisionOptions) map[string]string {
	bytes := o.PVC.Spec.Resources.Requests.Storage().Value()
	options := map[string]string{
		flex.NameKey:   o.PVName,
		"requestBytes": strconv.FormatInt(bytes, 10),
		"requestMiB":   strconv.FormatInt(util.RoundUpSize(bytes, backends.MiB), 10),
		"requestGiB":   strconv.FormatInt(util.RoundUpSize(bytes, backends.GiB), 10),
	}
	if d.pool != nil {
		options[flex.ClaimKey] = o.PVC.Namespace + "/" + o.PVC.Name
		modes := o.PVC.Spec.AccessModes
		options[flex.ManyNodesKey] = strconv.FormatBool(slices.Contains(modes, corev1.ReadWriteMany) || slices.Contains(modes, corev1.ReadOnlyMany))
		for key, value := range o.PVC.Labels {
			options[flex.ClaimLabelPrefix+key] = value
		}
	}
	maps.Copy(options, o.StorageClass.Parameters)
	return options
}

func newVolume(d *Driver, o controller.ProvisionOptions) *corev1.PersistentVolume {
	policy := corev1.PersistentVolumeReclaimDelete
	if o.StorageClass.ReclaimPolicy != nil {
		policy = *o.StorageClass.ReclaimPolicy
	}
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: o.PVName, Annotations: map[string]string{CreatedByAnnotation: CreatedBy, identityAnnotation: ""}},
		Spec: corev1.PersistentVolumeSpec{
			PersistentVolumeReclaimPolicy: policy,
			AccessModes:                   o.PVC.Spec.AccessModes,
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: *o.PVC.Spec.Resources.Requests.Storage()},
			PersistentVolumeSource:        corev1.PersistentVolumeSource{FlexVolume: &corev1.FlexPersistentVolumeSource{Driver: d.FlexName}},
		},
	}
}

// describe puts on a PV what the driver said of its volume.
func describe(pv *corev1.PersistentVolume, v flex.Volume) {
	if v.Size > 0 {
		pv.Spec.Capacity[corev1.ResourceStorage] = *resource.NewQuantity(v.Size, resource.BinarySI)
	}
	pv.Spec.FlexVolume.FSType = v.FSType
	pv.Labels = map[string]string{}
	maps.Copy(pv.Labels, v.Labels)
	maps.Copy(pv.Labels, v.Topology)
	for key, value := range v.Annotations {
		if _, ours := pv.Annotations[key]; !ours {
			pv.Annotations[key] = value
		}
	}
	requireLabels(pv, v.Topology)
}

// requireLabels keeps a PV's pods to the nodes that have all of the labels.
func requireLabels(pv *corev1.PersistentVolume, labels map[string]string) {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if pv.Spec.NodeAffinity == nil {
			pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: make([]corev1.NodeSelectorTerm, 1)}}
		}
		term := &pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0]
		term.MatchExpressions = append(term.MatchExpressions, corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{labels[key]}})
	}
}
