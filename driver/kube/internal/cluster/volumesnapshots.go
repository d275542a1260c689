package cluster

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"stowage/driver/kube/internal/snapshotapi"
	"stowage/driver/kube/internal/swap"
	"stowage/driver/pool"
)

// listCustom lists a custom resource. It returns nothing if the CRD is not installed.
func (c *Cluster) listCustom(ctx context.Context, resource schema.GroupVersionResource) ([]unstructured.Unstructured, error) {
	client, err := dynamic.NewForConfig(c.Config)
	if err != nil {
		return nil, err
	}
	list, err := client.Resource(resource).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, swap.IgnoreNotFound(err)
	}
	return list.Items, nil
}

// snapshotContents lists the cluster's VolumeSnapshotContents.
func (c *Cluster) snapshotContents(ctx context.Context) (contents []*snapshotapi.Content, err error) {
	objects, err := c.listCustom(ctx, snapshotapi.Contents)
	for i := range objects {
		content, err := snapshotapi.Decode[snapshotapi.Content](&objects[i])
		if err != nil {
			return nil, err
		}
		contents = append(contents, content)
	}
	return contents, err
}

// describeContent names a VolumeSnapshotContent and its VolumeSnapshot, for a message.
func describeContent(content *snapshotapi.Content) string {
	return fmt.Sprintf("VolumeSnapshotContent %s, of VolumeSnapshot %s/%s", content.Name, content.Spec.Snapshot.Namespace, content.Spec.Snapshot.Name)
}

// checkNoVolumeSnapshot refuses to delete a snapshot that a VolumeSnapshotContent refers to, because the content would
// still say that it is ready to use.
func (c *Cluster) checkNoVolumeSnapshot(ctx context.Context, s SnapshotRow) error {
	if spec, err := pool.Parse([]byte(c.pools[s.Pool])); err == nil && !spec.CSI {
		return nil
	}
	contents, err := c.snapshotContents(ctx)
	for _, content := range contents {
		if content.Spec.Driver == pool.CSIDriver(s.Pool) && content.Status.SnapshotHandle == s.NameInPool {
			return fmt.Errorf("snapshot %q belongs to %s; delete those instead", s.Name, describeContent(content))
		}
	}
	return err
}

// checkVolumeSnapshots records as blockers the VolumeSnapshotContents whose finalizer only an agent can remove.
func (u *uninstall) checkVolumeSnapshots(ctx context.Context) error {
	contents, err := u.snapshotContents(ctx)
	for _, content := range contents {
		if what := describeContent(content); u.isOurs(content.Spec.Driver) && u.includesNode(content.Node()) {
			u.blockUnlessForced(what+", cannot be deleted with no agent; delete both, with the deletionPolicy Retain to keep the snapshot", what)
		}
	}
	return err
}
