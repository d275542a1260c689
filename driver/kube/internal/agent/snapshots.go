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

// newContentInformer keeps trying, in silence, where the cluster has no such resource.
func (a *agent) newContentInformer() cache.SharedIndexInformer {
	contents := a.Dynamic.Resource(snapshotapi.Contents)
	source := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{ListWithContextFunc: inPages(contents.List, a.shrink), WatchFuncWithContext: contents.Watch}, a.Dynamic)
	informer := cache.NewSharedIndexInformer(source, &unstructured.Unstructured{}, 0, cache.Indexers{})
	// Neither fails before the informer has started.
	_ = informer.SetTransform(a.shrinkContent)
	_ = informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, r *cache.Reflector, err error) {
		if !apierrors.IsNotFound(err) {
			cache.DefaultWatchErrorHandler(ctx, r, err)
		}
	})
	return informer
}

// shrinkContent keeps only the name of a content for which no pool has anything to do.
func (a *agent) shrinkContent(object any) (any, error) {
	u, isWhole := object.(*unstructured.Unstructured)
	if !isWhole {
		return object, nil
	}
	c, err := snapshotapi.Decode[snapshotapi.Content](u)
	if p := a.poolNamed(c.Spec.Driver); err != nil || p == nil || p.needOfContent(c) == "" {
		return &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: u.GetName(), ResourceVersion: u.GetResourceVersion()}}, nil //nolint:nilerr // one bad object must not stop the informer
	}
	c.ManagedFields = nil
	return c, nil
}

// needOfContent waits for the finalizer, without which a content could go and leave its snapshot behind.
func (p *provisioner) needOfContent(c *snapshotapi.Content) string {
	switch {
	case c.Spec.Driver != pool.CSIDriver(p.pool.Name) || !c.IsProtected():
	case c.IsReleased():
		return c.Spec.DeletionPolicy + " on " + c.Node()
	case !c.Status.ReadyToUse || p.isNodeLocal() && c.Node() == "":
		return "ready on " + c.Node()
	}
	return ""
}

// snapshotOf is the name in the pool of a content's snapshot. It is known before the snapshot is taken,
// so one whose taking was cut short is found again, and removed, with no note of that on the content.
func snapshotOf(c *snapshotapi.Content) string {
	return cmp.Or(c.Status.SnapshotHandle, c.Spec.Source.SnapshotHandle, fmt.Sprintf("%s.snapshot-%s", c.Spec.Snapshot.Namespace, c.Spec.Snapshot.UID))
}

// syncContent is the driver's side of a VolumeSnapshotContent. The cluster's snapshot controller copies its status to the VolumeSnapshot.
func (p *provisioner) syncContent(ctx context.Context, cached *snapshotapi.Content) error {
	controller, isPlaceless := p.now().controller, p.isNodeLocal() && cached.Node() == ""
	if controller == nil || !isPlaceless && !p.actsFor(cached.Node()) {
		return nil
	}
	// The cache may be behind someone who has just saved the snapshot with Retain.
	c, err := snapshotapi.Get[snapshotapi.Content](ctx, p.Dynamic.Resource(snapshotapi.Contents), cached.Name)
	switch {
	case err != nil || p.needOfContent(c) != p.needOfContent(cached):
		return err // the change brings it back
	case isPlaceless:
		err = p.placeContent(ctx, controller, c)
	case c.IsReleased():
		err = p.releaseContent(ctx, controller, c)
	default:
		err = p.fillContent(ctx, controller, c)
	}
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) && ctx.Err() == nil {
		message := p.messageOf(err)
		p.warn(&corev1.ObjectReference{APIVersion: snapshotapi.Contents.GroupVersion().String(), Kind: "VolumeSnapshotContent", Name: c.Name, UID: c.UID}, c.UID, "SnapshotFailed", message)
		status := fields{"readyToUse": c.Status.ReadyToUse, "error": fields{"time": metav1.Now(), "message": message}}
		_ = p.patchContent(ctx, c, fields{"status": status}, "status") // the next attempt says it again
	}
	return err
}

// placeContent is for a content in a node-local pool that names no node. If this one has its snapshot, it names itself.
func (p *provisioner) placeContent(ctx context.Context, controller spec.ControllerServer, c *snapshotapi.Content) error {
	switch {
	case c.IsReleased() && (c.Spec.DeletionPolicy != "Delete" || c.Status.SnapshotHandle == ""):
		return p.removeFinalizer(ctx, c)
	case c.Spec.Source.VolumeHandle != "" && c.Status.SnapshotHandle == "":
		if !isPlaced(p.volumeCalled(c.Spec.Source.VolumeHandle)) {
			return nil
		}
		return fmt.Errorf("the cluster's snapshot controller did not say which node has the volume; run it with %s, and make the VolumeSnapshot anew", snapshotapi.DistributedFlag)
	}
	if found, err := findSnapshot(ctx, controller, snapshotOf(c)); found == nil {
		return err
	}
	return p.patchContent(ctx, c, fields{"metadata": fields{"resourceVersion": c.ResourceVersion, "labels": fields{snapshotapi.NodeLabel: p.Node}}})
}

// findSnapshot returns nil for one that the pool does not have.
func findSnapshot(ctx context.Context, controller spec.ControllerServer, name string) (*spec.Snapshot, error) {
	list, err := controller.ListSnapshots(ctx, &spec.ListSnapshotsRequest{SnapshotId: name})
	if len(list.GetEntries()) == 0 {
		return nil, err
	}
	return list.GetEntries()[0].GetSnapshot(), nil
}

// fillContent takes a content's snapshot, or finds the one that it names.
func (p *provisioner) fillContent(ctx context.Context, controller spec.ControllerServer, c *snapshotapi.Content) (err error) {
	var snapshot *spec.Snapshot
	// One that has been taken is never taken again, since it would then be of another moment.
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
	// A content that names a snapshot owns it only once that has been found.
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

// snapshotSource leads from a VolumeSnapshot in a claim's namespace to its snapshot. Anybody can
// write the name of a content into a VolumeSnapshot, so the content must name that one in turn.
func (p *provisioner) snapshotSource(ctx context.Context, namespace, name string) (*source, error) {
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
	return &source{option: "fromSnapshot", name: c.Status.SnapshotHandle, node: c.Node()}, nil
}
