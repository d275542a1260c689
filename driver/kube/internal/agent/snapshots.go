package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"stowage/driver/kube/internal/snapshotapi"
	"stowage/driver/pool"
)

// newContentInformer returns an informer of VolumeSnapshotContents. If the CRD is not installed, it keeps retrying
// without logging errors.
func (a *agent) newContentInformer() cache.SharedIndexInformer {
	contents := a.Dynamic.Resource(snapshotapi.Contents)
	source := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{ListWithContextFunc: pagedList(contents.List, a.trim), WatchFuncWithContext: contents.Watch}, a.Dynamic)
	informer := cache.NewSharedIndexInformer(source, &unstructured.Unstructured{}, 0, cache.Indexers{})
	// These two calls can fail only after the informer has started.
	_ = informer.SetTransform(a.trimContent)
	_ = informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, r *cache.Reflector, err error) {
		if !apierrors.IsNotFound(err) {
			cache.DefaultWatchErrorHandler(ctx, r, err)
		}
	})
	return informer
}

// trimContent is that informer's transform. It keeps only the name of a VolumeSnapshotContent that needs no work from
// any pool.
func (a *agent) trimContent(object any) (any, error) {
	u, isWhole := object.(*unstructured.Unstructured)
	if !isWhole {
		return object, nil
	}
	c, err := snapshotapi.Decode[snapshotapi.Content](u)
	if p := a.poolNamed(c.Spec.Driver); err != nil || p == nil || p.pendingContentWork(c) == "" {
		return &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: u.GetName(), ResourceVersion: u.GetResourceVersion()}}, nil //nolint:nilerr // one bad object must not stop the informer
	}
	c.ManagedFields = nil
	return c, nil
}

// pendingContentWork describes the work that a VolumeSnapshotContent needs, or returns "". It waits until the content
// has its finalizer. Without that, the content could be deleted and leak its snapshot.
func (p *provisioner) pendingContentWork(c *snapshotapi.Content) string {
	switch {
	case c.Spec.Driver != pool.CSIDriver(p.pool.Name) || !c.IsProtected():
	case c.IsReleased():
		return c.Spec.DeletionPolicy + " on " + c.Node()
	case !c.Status.ReadyToUse || p.isNodeLocal() && c.Node() == "":
		return "ready on " + c.Node()
	}
	return ""
}

// snapshotOf returns the pool's name for a content's snapshot. The name is deterministic, so a snapshot whose creation
// was interrupted can be found and deleted even though the content's status does not record it.
func snapshotOf(c *snapshotapi.Content) string {
	return cmp.Or(c.Status.SnapshotHandle, c.Spec.Source.SnapshotHandle, fmt.Sprintf("%s.snapshot-%s", c.Spec.Snapshot.Namespace, c.Spec.Snapshot.UID))
}

// syncContent reconciles a VolumeSnapshotContent, as the external-snapshotter sidecar would. The cluster's snapshot
// controller copies the content's status to the VolumeSnapshot.
func (p *provisioner) syncContent(ctx context.Context, cached *snapshotapi.Content) error {
	controller, isUnassigned := p.currentState().controller, p.isNodeLocal() && cached.Node() == ""
	if controller == nil || !isUnassigned && !p.isResponsibleFor(cached.Node()) {
		return nil
	}
	// Read the content from the API server. The cache may not yet show that someone has just changed its deletion
	// policy to Retain.
	c, err := snapshotapi.Get[snapshotapi.Content](ctx, p.Dynamic.Resource(snapshotapi.Contents), cached.Name)
	switch {
	case err != nil || p.pendingContentWork(c) != p.pendingContentWork(cached):
		return err // if the content has changed, that update requeues it
	case isUnassigned:
		err = p.assignContent(ctx, controller, c)
	case c.IsReleased():
		err = p.releaseContent(ctx, controller, c)
	default:
		err = p.ensureSnapshot(ctx, controller, c)
	}
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) && ctx.Err() == nil {
		message := p.messageOf(err)
		p.warn(&corev1.ObjectReference{APIVersion: snapshotapi.Contents.GroupVersion().String(), Kind: "VolumeSnapshotContent", Name: c.Name, UID: c.UID}, c.UID, "SnapshotFailed", message)
		status := fields{"readyToUse": c.Status.ReadyToUse, "error": fields{"time": metav1.Now(), "message": message}}
		_ = p.patchContent(ctx, c, fields{"status": status}, "status") // the next attempt writes it again
	}
	return err
}

// assignContent handles a content in a node-local pool that has no node label. If this node has the snapshot, it labels
// the content with its own name.
func (p *provisioner) assignContent(ctx context.Context, controller spec.ControllerServer, c *snapshotapi.Content) error {
	switch {
	case c.IsReleased() && (c.Spec.DeletionPolicy != "Delete" || c.Status.SnapshotHandle == ""):
		return p.removeFinalizer(ctx, c)
	case c.Spec.Source.VolumeHandle != "" && c.Status.SnapshotHandle == "":
		if !hasNode(p.pvOfVolume(c.Spec.Source.VolumeHandle)) {
			return nil
		}
		return fmt.Errorf("the cluster's snapshot controller did not say which node has the volume; run it with %s, and re-create the VolumeSnapshot", snapshotapi.DistributedFlag)
	}
	if found, err := findSnapshot(ctx, controller, snapshotOf(c)); found == nil {
		return err
	}
	return p.patchContent(ctx, c, fields{"metadata": fields{"resourceVersion": c.ResourceVersion, "labels": fields{snapshotapi.NodeLabel: p.Node}}})
}

// findSnapshot returns the named snapshot, or nil if the pool does not have it.
func findSnapshot(ctx context.Context, controller spec.ControllerServer, name string) (*spec.Snapshot, error) {
	list, err := controller.ListSnapshots(ctx, &spec.ListSnapshotsRequest{SnapshotId: name})
	if len(list.GetEntries()) == 0 {
		return nil, err
	}
	return list.GetEntries()[0].GetSnapshot(), nil
}

// ensureSnapshot takes a content's snapshot, or finds a pre-provisioned one, and marks the content ready.
func (p *provisioner) ensureSnapshot(ctx context.Context, controller spec.ControllerServer, c *snapshotapi.Content) (err error) {
	var snapshot *spec.Snapshot
	// Never take a snapshot again once its handle is recorded: the second would show a different point in time.
	if volume := c.Spec.Source.VolumeHandle; volume != "" && c.Status.SnapshotHandle == "" {
		var taken *spec.CreateSnapshotResponse
		taken, err = controller.CreateSnapshot(ctx, &spec.CreateSnapshotRequest{Name: snapshotOf(c), SourceVolumeId: volume})
		snapshot = taken.GetSnapshot()
		p.noteSpaceChanged()
	} else {
		snapshot, err = findSnapshot(ctx, controller, snapshotOf(c))
	}
	if snapshot == nil {
		return cmp.Or(err, fmt.Errorf("pool %q has no snapshot %q; `kubectl stowage snapshot ls -A -o json` shows each one's nameInPool", p.pool.Name, snapshotOf(c)))
	}
	return p.patchContent(ctx, c, fields{"status": fields{
		"snapshotHandle": snapshot.GetSnapshotId(), "readyToUse": true, "error": nil,
		"restoreSize": snapshot.GetSizeBytes(), "creationTime": snapshot.GetCreationTime().AsTime().UnixNano(),
	}}, "status")
}

func (p *provisioner) releaseContent(ctx context.Context, controller spec.ControllerServer, c *snapshotapi.Content) error {
	// A pre-provisioned content owns its snapshot only once it has been found and its handle recorded.
	if c.Spec.DeletionPolicy == "Delete" && (c.Spec.Source.VolumeHandle != "" || c.Status.SnapshotHandle != "") {
		if _, err := controller.DeleteSnapshot(ctx, &spec.DeleteSnapshotRequest{SnapshotId: snapshotOf(c)}); err != nil {
			return err
		}
		p.noteSpaceChanged()
	}
	return p.removeFinalizer(ctx, c)
}

func (a *agent) removeFinalizer(ctx context.Context, c *snapshotapi.Content) error {
	others := slices.DeleteFunc(slices.Clone(c.Finalizers), func(f string) bool { return f == snapshotapi.Finalizer })
	return a.patchContent(ctx, c, fields{"metadata": fields{"resourceVersion": c.ResourceVersion, "finalizers": others}})
}

func (a *agent) patchContent(ctx context.Context, c *snapshotapi.Content, patch fields, subresources ...string) error {
	_, err := a.Dynamic.Resource(snapshotapi.Contents).Patch(ctx, c.Name, types.MergePatchType, patch.json(), metav1.PatchOptions{}, subresources...)
	return err
}

// snapshotSource resolves a VolumeSnapshot in a claim's namespace to the pool's snapshot. Anyone can write a content's
// name into a VolumeSnapshot, so the content must refer back to it.
func (p *provisioner) snapshotSource(ctx context.Context, namespace, name string) (*dataSource, error) {
	if !p.csi {
		return nil, fmt.Errorf("only a pool with `csi: true` has VolumeSnapshots, and pool %q does not; remove dataSource, and see `kubectl stowage restore`", p.pool.Name)
	}
	snapshot, err := snapshotapi.Get[snapshotapi.Snapshot](ctx, p.Dynamic.Resource(snapshotapi.Snapshots).Namespace(namespace), name)
	if err != nil {
		return nil, fmt.Errorf("looking up the dataSource: %w", err)
	}
	notReady := errors.New("the dataSource, VolumeSnapshot " + name + ", is not ready to use yet")
	if snapshot.Status.Content == "" {
		return nil, notReady
	}
	c, err := snapshotapi.Get[snapshotapi.Content](ctx, p.Dynamic.Resource(snapshotapi.Contents), snapshot.Status.Content)
	switch {
	case err != nil:
		return nil, fmt.Errorf("looking up the content of the dataSource: %w", err)
	case c.Spec.Snapshot.UID != snapshot.UID:
		return nil, notReady
	case c.Spec.Driver != pool.CSIDriver(p.pool.Name):
		return nil, fmt.Errorf("the dataSource, VolumeSnapshot %s, is not in the pool %s, but of the driver %s; give the claim a StorageClass of that", name, p.pool.Name, c.Spec.Driver)
	case !c.Status.ReadyToUse || c.Status.SnapshotHandle == "":
		return nil, notReady
	}
	return &dataSource{option: "fromSnapshot", name: c.Status.SnapshotHandle, node: c.Node()}, nil
}
