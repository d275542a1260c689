package agent

import (
	"cmp"
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	storageinformers "k8s.io/client-go/informers/storage/v1"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/util"

	"stowage/driver/kube/internal/pvsource"
)

// Annotations on claims and volumes.
const (
	provisionerAnnotation     = "volume.kubernetes.io/storage-provisioner"
	betaProvisionerAnnotation = "volume.beta.kubernetes.io/storage-provisioner"
	selectedNodeAnnotation    = "volume.kubernetes.io/selected-node"

	// ProvisionedByAnnotation names the provisioner that will delete a PV.
	ProvisionedByAnnotation = "pv.kubernetes.io/provisioned-by"

	// CreatedByAnnotation has the value CreatedBy on every PV of a flex provisioner.
	CreatedByAnnotation = "kubernetes.io/createdby"
	CreatedBy           = "flex-dynamic-provisioner"

	// identityAnnotation is always empty, as the provisioner that this one
	// replaces has it. That one can then still delete our PVs.
	identityAnnotation = "Provisioner_Id"

	// NodeAnnotation names the node that holds a node-local volume. The PV's
	// affinity cannot: it goes by the hostname label, which may differ.
	NodeAnnotation = "stowage/node"
)

// Finalizer is the library's. Only the agent that serves a PV removes it in the usual course.
const Finalizer = "external-provisioner.volume.kubernetes.io/finalizer"

type caches struct {
	claims, volumes, classes cache.SharedIndexInformer

	// pods are those that wait on this node. It is nil outside the DaemonSet.
	pods cache.SharedIndexInformer

	// contents are VolumeSnapshotContents. These two are nil unless a pool's CSI driver needs them.
	contents, attachments cache.SharedIndexInformer
}

func (a *agent) newCaches() caches {
	claims, volumes := a.Client.CoreV1().PersistentVolumeClaims(metav1.NamespaceAll), a.Client.CoreV1().PersistentVolumes()
	c := caches{
		claims:  a.newInformer(&corev1.PersistentVolumeClaim{}, inPages(claims.List, a.shrink), claims.Watch),
		volumes: a.newInformer(&corev1.PersistentVolume{}, inPages(volumes.List, a.shrink), volumes.Watch),
		classes: storageinformers.NewStorageClassInformer(a.Client, 0, nil),
	}
	_, _ = c.classes.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(object any) {
			a.capacity.changed.send()
			// Its claims may have come first.
			if class, ok := object.(*storagev1.StorageClass); ok && a.poolNamed(class.Provisioner) != nil {
				a.poolNamed(class.Provisioner).claims.replay()
			}
		},
		DeleteFunc: func(any) { a.capacity.changed.send() },
	})
	if a.DaemonSet != nil {
		c.pods = a.newPodInformer()
	}
	if slices.ContainsFunc(a.pools, func(p *provisioner) bool { return p.csi }) {
		c.contents = a.newContentInformer()
	}
	if slices.ContainsFunc(a.pools, func(p *provisioner) bool { return p.attaches }) {
		attachments := a.Client.StorageV1().VolumeAttachments()
		c.attachments = a.newInformer(&storagev1.VolumeAttachment{}, inPages(attachments.List, a.shrink), attachments.Watch)
	}
	return c
}

func (a *agent) newInformer(example runtime.Object, list cache.ListWithContextFunc, watch cache.WatchFuncWithContext) cache.SharedIndexInformer {
	source := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{ListWithContextFunc: list, WatchFuncWithContext: watch}, a.Client)
	informer := cache.NewSharedIndexInformer(source, example, 0, cache.Indexers{})
	_ = informer.SetTransform(a.shrink) // it fails only once the informer has started
	return informer
}

// inPages shrinks each page of a list as it arrives. Left to itself, an informer
// asks for a list that the server sends whole, and shrinks it only then.
func inPages[List runtime.Object](list func(context.Context, metav1.ListOptions) (List, error), shrink cache.TransformFunc) cache.ListWithContextFunc {
	const pageSize = 250
	return func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		options.Limit, options.ResourceVersion, options.ResourceVersionMatch = pageSize, "", ""
		page, err := list(ctx, options)
		if err != nil {
			return nil, err
		}
		items, err := meta.ExtractList(page)
		for i := range items {
			shrunk, _ := shrink(items[i])
			items[i], _ = shrunk.(runtime.Object)
		}
		return page, errors.Join(err, meta.SetList(page, items))
	}
}

func (c caches) start(ctx context.Context) {
	for _, informer := range []cache.SharedIndexInformer{c.claims, c.volumes, c.classes, c.pods, c.contents, c.attachments} {
		if informer != nil {
			go informer.RunWithContext(ctx)
		}
	}
}

// synced leaves out the pods, which an older role does not let the agent list, and what only CSI needs.
func (c caches) synced() bool {
	return c.claims.HasSynced() && c.volumes.HasSynced() && c.classes.HasSynced()
}

// cached returns nil for an object that is not there.
func cached[Object any](informer cache.SharedIndexInformer, key string) *Object {
	object, _, _ := informer.GetStore().GetByKey(key)
	found, _ := object.(*Object)
	return found
}

func allCached[Object any](informer cache.SharedIndexInformer) (objects []*Object) {
	for _, object := range informer.GetStore().List() {
		if typed, ok := object.(*Object); ok {
			objects = append(objects, typed)
		}
	}
	return objects
}

func (c caches) claim(key string) *corev1.PersistentVolumeClaim {
	return cached[corev1.PersistentVolumeClaim](c.claims, key)
}

func (c caches) volume(name string) *corev1.PersistentVolume {
	return cached[corev1.PersistentVolume](c.volumes, name)
}

func (c caches) classOf(claim *corev1.PersistentVolumeClaim) *storagev1.StorageClass {
	return cached[storagev1.StorageClass](c.classes, util.GetPersistentVolumeClaimClass(claim))
}

// shrink keeps little more than the name of an object that is not this
// process's business. Every node watches every claim in the cluster.
func (a *agent) shrink(object any) (any, error) {
	identity := func(m metav1.ObjectMeta) metav1.ObjectMeta {
		return metav1.ObjectMeta{Name: m.Name, Namespace: m.Namespace, UID: m.UID, ResourceVersion: m.ResourceVersion}
	}
	switch o := object.(type) {
	case *corev1.PersistentVolumeClaim:
		a.anticipate(o)
		mayNeedStatus := o.Status.Phase == corev1.ClaimPending || o.Status.AllocatedResources != nil
		if o.Spec.VolumeName != "" && !isShort(o) && (!mayNeedStatus || a.poolOfClaim(o) == nil) {
			bound := &corev1.PersistentVolumeClaim{ObjectMeta: identity(o.ObjectMeta), Spec: corev1.PersistentVolumeClaimSpec{VolumeName: o.Spec.VolumeName}}
			if wish, found := o.Annotations[backupAnnotation]; found {
				bound.Annotations = map[string]string{backupAnnotation: wish}
			}
			return bound, nil
		}
		o.ManagedFields = nil
	case *corev1.PersistentVolume:
		if a.poolOfVolume(o) == nil {
			return summarise(o, identity(o.ObjectMeta)), nil
		}
		o.ManagedFields = nil
	case *storagev1.VolumeAttachment:
		if p := a.poolNamed(o.Spec.Attacher); p == nil || p.needOfAttachment(o) == "" {
			return &storagev1.VolumeAttachment{ObjectMeta: identity(o.ObjectMeta)}, nil
		}
	case *corev1.Pod:
		return &corev1.Pod{ObjectMeta: identity(o.ObjectMeta), Spec: corev1.PodSpec{Volumes: claimVolumes(o)}}, nil
	}
	return object, nil
}

// summarise keeps of one of Stowage's PVs where it is and whose, for explaining why a claim waits.
func summarise(pv *corev1.PersistentVolume, identity metav1.ObjectMeta) *corev1.PersistentVolume {
	summary := &corev1.PersistentVolume{ObjectMeta: identity}
	if by := pv.Annotations[ProvisionedByAnnotation]; isStowages(by) {
		summary.Annotations = map[string]string{ProvisionedByAnnotation: by, NodeAnnotation: pv.Annotations[NodeAnnotation]}
		summary.Spec.ClaimRef, summary.Spec.PersistentVolumeReclaimPolicy = pv.Spec.ClaimRef, pv.Spec.PersistentVolumeReclaimPolicy
		summary.Finalizers, summary.DeletionTimestamp, summary.Status.Phase = pv.Finalizers, pv.DeletionTimestamp, pv.Status.Phase
	}
	return summary
}

func isStowages(provisionerName string) bool {
	_, isStowage := pvsource.OfProvisioner(provisionerName)
	return isStowage
}

// anticipate names the provisioner on our copy of a claim for which the scheduler
// has asked for a new volume. The controller manager is about to do the same, but
// its 20 requests a second are what a burst of claims waits for. Where it finds
// the PV made already, it has half as many to send.
func (a *agent) anticipate(claim *corev1.PersistentVolumeClaim) {
	if claim.Annotations[selectedNodeAnnotation] == "" || claim.Annotations[provisionerAnnotation] != "" {
		return
	}
	if class := a.caches.classOf(claim); class != nil && waitsForScheduler(class) {
		claim.Annotations[provisionerAnnotation] = class.Provisioner
	}
}

// provisionerOf goes by the class for a claim that Kubernetes has not yet asked anybody to provision.
func (a *agent) provisionerOf(claim *corev1.PersistentVolumeClaim) string {
	name := cmp.Or(claim.Annotations[provisionerAnnotation], claim.Annotations[betaProvisionerAnnotation])
	if class := a.caches.classOf(claim); name == "" && class != nil {
		return class.Provisioner
	}
	return name
}

func (a *agent) poolOfClaim(claim *corev1.PersistentVolumeClaim) *provisioner {
	return a.poolNamed(a.provisionerOf(claim))
}

// poolOfVolume is nil for a volume on another node. There the driver would find
// nothing, and call that deleted. A PV that was written by hand goes by its driver.
func (a *agent) poolOfVolume(pv *corev1.PersistentVolume) *provisioner {
	if node := pv.Annotations[NodeAnnotation]; node != "" && node != a.Node {
		return nil
	}
	if by, isProvisioned := pv.Annotations[ProvisionedByAnnotation]; isProvisioned {
		return a.poolNamed(by)
	}
	for _, p := range a.pools {
		if p.isDriverOf(pv) {
			return p
		}
	}
	return nil
}

func (p *provisioner) isDriverOf(pv *corev1.PersistentVolume) bool {
	s, isStowage := pvsource.Of(pv)
	return isStowage && p.isStowage() && s.Pool == p.pool.Name
}

// volumeCalled returns the PV of a volume by the driver's name for it, or nil. Only a CSI PV can have another name.
func (p *provisioner) volumeCalled(name string) *corev1.PersistentVolume {
	if pv := p.caches.volume(name); pv != nil && p.poolOfVolume(pv) == p && (pv.Spec.CSI == nil || pv.Spec.CSI.VolumeHandle == name) {
		return pv
	}
	for _, pv := range allCached[corev1.PersistentVolume](p.caches.volumes) {
		if pv.Spec.CSI != nil && pv.Spec.CSI.VolumeHandle == name && p.poolOfVolume(pv) == p {
			return pv
		}
	}
	return nil
}
