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

	// identityAnnotation is set, with an empty value, as Kubernetes' former external flex provisioner set it. That
	// provisioner can then still delete the PVs created here.
	identityAnnotation = "Provisioner_Id"

	// NodeAnnotation names the node that holds a node-local volume. The PV's node affinity cannot serve, because it
	// uses the hostname label, which may differ from the node's name.
	NodeAnnotation = "stowage/node"
)

// Finalizer is the one that sig-storage-lib-external-provisioner puts on PVs. Normally only the agent that is
// responsible for a PV removes it.
const Finalizer = "external-provisioner.volume.kubernetes.io/finalizer"

// caches holds the informers that all pools share.
type caches struct {
	claims, volumes, classes cache.SharedIndexInformer

	// pods holds this node's pending pods. It is nil outside the DaemonSet.
	pods cache.SharedIndexInformer

	// contents holds VolumeSnapshotContents, and attachments VolumeAttachments. Each is nil unless some pool's CSI
	// driver needs it.
	contents, attachments cache.SharedIndexInformer
}

func (a *agent) newCaches() caches {
	claims, volumes := a.Client.CoreV1().PersistentVolumeClaims(metav1.NamespaceAll), a.Client.CoreV1().PersistentVolumes()
	c := caches{
		claims:  a.newInformer(&corev1.PersistentVolumeClaim{}, pagedList(claims.List, a.trim), claims.Watch),
		volumes: a.newInformer(&corev1.PersistentVolume{}, pagedList(volumes.List, a.trim), volumes.Watch),
		classes: storageinformers.NewStorageClassInformer(a.Client, 0, nil),
	}
	_, _ = c.classes.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(object any) {
			a.capacity.changed.send()
			// Claims may have been created before their class, so requeue them.
			if class, ok := object.(*storagev1.StorageClass); ok && a.poolNamed(class.Provisioner) != nil {
				a.poolNamed(class.Provisioner).claims.resync()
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
		c.attachments = a.newInformer(&storagev1.VolumeAttachment{}, pagedList(attachments.List, a.trim), attachments.Watch)
	}
	return c
}

func (a *agent) newInformer(example runtime.Object, list cache.ListWithContextFunc, watch cache.WatchFuncWithContext) cache.SharedIndexInformer {
	source := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{ListWithContextFunc: list, WatchFuncWithContext: watch}, a.Client)
	informer := cache.NewSharedIndexInformer(source, example, 0, cache.Indexers{})
	_ = informer.SetTransform(a.trim) // it fails only once the informer has started
	return informer
}

// pagedList returns a list function that fetches one page at a time and trims each page as it arrives. By default an
// informer receives the whole list before it transforms any object, which needs far more memory.
func pagedList[List runtime.Object](list func(context.Context, metav1.ListOptions) (List, error), trim cache.TransformFunc) cache.ListWithContextFunc {
	const pageSize = 250
	return func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		options.Limit, options.ResourceVersion, options.ResourceVersionMatch = pageSize, "", ""
		page, err := list(ctx, options)
		if err != nil {
			return nil, err
		}
		items, err := meta.ExtractList(page)
		for i := range items {
			trimmed, _ := trim(items[i])
			items[i], _ = trimmed.(runtime.Object)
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

// synced reports whether the claim, PV and StorageClass informers have synced. It ignores the CSI informers, and the
// pod informer, which an older release's ClusterRole does not allow.
func (c caches) synced() bool {
	return c.claims.HasSynced() && c.volumes.HasSynced() && c.classes.HasSynced()
}

// cached returns the informer's object with the given key, or nil if there is none.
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

// trim is the informers' transform. It reduces an object that this process does not act on to little more than its
// name. That saves memory, since the agent on every node watches every claim in the cluster.
func (a *agent) trim(object any) (any, error) {
	identity := func(m metav1.ObjectMeta) metav1.ObjectMeta {
		return metav1.ObjectMeta{Name: m.Name, Namespace: m.Namespace, UID: m.UID, ResourceVersion: m.ResourceVersion}
	}
	switch o := object.(type) {
	case *corev1.PersistentVolumeClaim:
		a.assumeProvisioner(o)
		mayNeedStatus := o.Status.Phase == corev1.ClaimPending || o.Status.AllocatedResources != nil
		if o.Spec.VolumeName != "" && !needsExpansion(o) && (!mayNeedStatus || a.poolOfClaim(o) == nil) {
			bound := &corev1.PersistentVolumeClaim{ObjectMeta: identity(o.ObjectMeta), Spec: corev1.PersistentVolumeClaimSpec{VolumeName: o.Spec.VolumeName}}
			if setting, found := o.Annotations[backupAnnotation]; found {
				bound.Annotations = map[string]string{backupAnnotation: setting}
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
		if p := a.poolNamed(o.Spec.Attacher); p == nil || p.pendingAttachmentWork(o) == "" {
			return &storagev1.VolumeAttachment{ObjectMeta: identity(o.ObjectMeta)}, nil
		}
	case *corev1.Pod:
		return &corev1.Pod{ObjectMeta: identity(o.ObjectMeta), Spec: corev1.PodSpec{Volumes: claimVolumes(o)}}, nil
	}
	return object, nil
}

// summarise reduces a PV that another agent is responsible for. Of a Stowage PV it keeps the node, the claim and the
// deletion state, which reportStalled needs.
func summarise(pv *corev1.PersistentVolume, identity metav1.ObjectMeta) *corev1.PersistentVolume {
	summary := &corev1.PersistentVolume{ObjectMeta: identity}
	if by := pv.Annotations[ProvisionedByAnnotation]; isStowageProvisioner(by) {
		summary.Annotations = map[string]string{ProvisionedByAnnotation: by, NodeAnnotation: pv.Annotations[NodeAnnotation]}
		summary.Spec.ClaimRef, summary.Spec.PersistentVolumeReclaimPolicy = pv.Spec.ClaimRef, pv.Spec.PersistentVolumeReclaimPolicy
		summary.Finalizers, summary.DeletionTimestamp, summary.Status.Phase = pv.Finalizers, pv.DeletionTimestamp, pv.Status.Phase
	}
	return summary
}

func isStowageProvisioner(provisionerName string) bool {
	_, isStowage := pvsource.OfProvisioner(provisionerName)
	return isStowage
}

// assumeProvisioner sets the storage-provisioner annotation on the cached copy of a claim for which the scheduler has
// selected a node, so that provisioning starts at once. The controller manager is about to set it too, but its limit of
// 20 requests a second delays a burst of claims. If it finds that the PV already exists, it also has half as many
// requests to send.
func (a *agent) assumeProvisioner(claim *corev1.PersistentVolumeClaim) {
	if claim.Annotations[selectedNodeAnnotation] == "" || claim.Annotations[provisionerAnnotation] != "" {
		return
	}
	if class := a.caches.classOf(claim); class != nil && waitsForScheduler(class) {
		claim.Annotations[provisionerAnnotation] = class.Provisioner
	}
}

// provisionerOf returns the name of a claim's provisioner. Until Kubernetes has annotated the claim with one, that is
// the provisioner of its StorageClass.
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

// poolOfVolume returns the pool that is responsible for a PV, or nil. A static PV is matched by its driver. The result
// is nil for a volume on another node, because the driver here would not find it and would report its deletion as a
// success.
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

// pvOfVolume returns the PV of the volume that the driver knows by name, or nil. A FlexVolume PV has its volume's name,
// but a CSI PV may not.
func (p *provisioner) pvOfVolume(name string) *corev1.PersistentVolume {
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
