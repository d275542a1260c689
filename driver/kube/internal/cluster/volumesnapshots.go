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
)

// ListCustom lists a custom resource. It returns nothing if the CRD is not installed.
func (c *Cluster) ListCustom(ctx context.Context, resource schema.GroupVersionResource) ([]unstructured.Unstructured, error) {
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

// SnapshotContents lists the cluster's VolumeSnapshotContents.
func (c *Cluster) SnapshotContents(ctx context.Context) (contents []*snapshotapi.Content, err error) {
	objects, err := c.ListCustom(ctx, snapshotapi.Contents)
	for i := range objects {
		content, err := snapshotapi.Decode[snapshotapi.Content](&objects[i])
		if err != nil {
			return nil, err
		}
		contents = append(contents, content)
	}
	return contents, err
}

// DescribeContent names a VolumeSnapshotContent and its VolumeSnapshot, for a message.
func DescribeContent(content *snapshotapi.Content) string {
	return fmt.Sprintf("VolumeSnapshotContent %s, of VolumeSnapshot %s/%s", content.Name, content.Spec.Snapshot.Namespace, content.Spec.Snapshot.Name)
}
