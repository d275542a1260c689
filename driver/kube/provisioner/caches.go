package provisioner

import (
	"cmp"
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	storageinformers "k8s.io/client-go/informers/storage/v1"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/util"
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

type caches struct {
	claims, volumes *replayable
	classes         cache.SharedIndexInformer
}

func (p *provisioner) newCaches() caches {
	claims, volumes := p.Client.CoreV1().PersistentVolumeClaims(metav1.NamespaceAll), p.Client.CoreV1().PersistentVolumes()
	c := caches{
		claims:  p.watch(&corev1.PersistentVolumeClaim{}, inPages(claims.List, p.shrink), claims.Watch),
		volumes: p.watch(&corev1.PersistentVolume{}, inPages(volumes.List, p.shrink), volumes.Watch),
		classes: storageinformers.NewStorageClassInformer(p.Client, 0, nil),
	}
	_, _ = c.classes.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(any) { p.noteSpaceChanged() },
		DeleteFunc: func(any) { p.noteSpaceChanged() },
	})
	return c
}

func (p *provisioner) watch(example runtime.Object, list cache.ListWithContextFunc, watch cache.WatchFuncWithContext) *replayable {
	informer := cache.NewSharedIndexInformer(&cache.ListWatch{ListWithContextFunc: list, WatchFuncWithContext: watch}, example, 0, cache.Indexers{})
	_ = informer.SetTransform(p.shrink) // it fails only once the informer has started
	return &replayable{SharedIndexInformer: informer}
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
	go c.claims.RunWithContext(ctx)
	go c.volumes.RunWithContext(ctx)
	go c.classes.RunWithContext(ctx)
}

func (c caches) synced() bool {
	return c.claims.HasSynced() && c.volumes.HasSynced() && c.classes.HasSynced()
}

// shrink keeps little more than the name of an object that is not this
// process's business. Every node watches every claim in the cluster.
func (p *provisioner) shrink(object any) (any, error) {
	identity := func(m metav1.ObjectMeta) metav1.ObjectMeta {
		return metav1.ObjectMeta{Name: m.Name, Namespace: m.Namespace, UID: m.UID, ResourceVersion: m.ResourceVersion}
	}
	switch o := object.(type) {
	case *corev1.PersistentVolumeClaim:
		p.anticipate(o)
		if o.Spec.VolumeName != "" || p.driverOfClaim(o) == nil {
			return &corev1.PersistentVolumeClaim{ObjectMeta: identity(o.ObjectMeta)}, nil
		}
	case *corev1.PersistentVolume:
		if p.driverOfVolume(o) == nil {
			return &corev1.PersistentVolume{ObjectMeta: identity(o.ObjectMeta)}, nil
		}
		o.ManagedFields = nil
	}
	return object, nil
}

// anticipate names the provisioner on our copy of a claim for which the scheduler
// has asked for a new volume. The controller manager is about to do the same, but
// its 20 requests a second are what a burst of claims waits for. Where it finds
// the PV made already, it has half as many to send.
func (p *provisioner) anticipate(claim *corev1.PersistentVolumeClaim) {
	if claim.Annotations[selectedNodeAnnotation] == "" || claim.Annotations[provisionerAnnotation] != "" {
		return
	}
	if class, err := p.classLister().Get(util.GetPersistentVolumeClaimClass(claim)); err == nil && waitsForScheduler(class) {
		claim.Annotations[provisionerAnnotation] = class.Provisioner
	}
}

func (p *provisioner) driverOfClaim(claim *corev1.PersistentVolumeClaim) *Driver {
	return p.driverNamed(cmp.Or(claim.Annotations[provisionerAnnotation], claim.Annotations[betaProvisionerAnnotation]))
}

// driverOfVolume is nil for a volume on another node. There the driver would
// find nothing, and call that deleted.
func (p *provisioner) driverOfVolume(pv *corev1.PersistentVolume) *Driver {
	if node, isLocal := pv.Annotations[NodeAnnotation]; isLocal && node != p.Node {
		return nil
	}
	return p.driverNamed(pv.Annotations[ProvisionedByAnnotation])
}

// replayable is an informer that can offer its objects to the library again,
// when what this process may do with them has changed.
type replayable struct {
	cache.SharedIndexInformer
	handler cache.ResourceEventHandler
}

func (r *replayable) AddEventHandlerWithResyncPeriod(handler cache.ResourceEventHandler, _ time.Duration) (cache.ResourceEventHandlerRegistration, error) {
	r.handler = handler
	return r.AddEventHandler(handler)
}

func (r *replayable) replay() {
	for _, object := range r.GetStore().List() {
		r.handler.OnAdd(object, false)
	}
}
