// Package snapshotapi is the part of snapshot.storage.k8s.io/v1 that Stowage uses. It replaces the generated client,
// which every agent would have to link and initialise even if it served no CSI driver.
package snapshotapi

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
)

// Group is the API group. Its CRDs may not be installed in a cluster.
const Group = "snapshot.storage.k8s.io"

// The resources.
var (
	Snapshots = schema.GroupVersionResource{Group: Group, Version: "v1", Resource: "volumesnapshots"}
	Contents  = schema.GroupVersionResource{Group: Group, Version: "v1", Resource: "volumesnapshotcontents"}
	Classes   = schema.GroupVersionResource{Group: Group, Version: "v1", Resource: "volumesnapshotclasses"}
)

// What the cluster's snapshot controller puts on a VolumeSnapshotContent.
const (
	// NodeLabel names the volume's node. The controller sets it only if it runs with DistributedFlag.
	NodeLabel       = "snapshot.storage.kubernetes.io/managed-by"
	DistributedFlag = "--enable-distributed-snapshotting"

	// Finalizer must be removed by the CSI driver, once it has dealt with the snapshot.
	Finalizer = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"

	// ReleasedAnnotation says that the content's VolumeSnapshot is being deleted.
	ReleasedAnnotation = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
)

// Snapshot is a VolumeSnapshot.
type Snapshot struct {
	metav1.ObjectMeta `json:"metadata"`

	Status struct {
		Content string `json:"boundVolumeSnapshotContentName"`
	} `json:"status"`
}

// Content is a VolumeSnapshotContent.
type Content struct {
	metav1.ObjectMeta `json:"metadata"`

	Spec struct {
		Driver         string                 `json:"driver"`
		DeletionPolicy string                 `json:"deletionPolicy"`
		Snapshot       corev1.ObjectReference `json:"volumeSnapshotRef"`

		// Source holds either the volume to take a snapshot of, or a pre-provisioned snapshot.
		Source struct {
			VolumeHandle   string `json:"volumeHandle"`
			SnapshotHandle string `json:"snapshotHandle"`
		} `json:"source"`
	} `json:"spec"`

	Status struct {
		SnapshotHandle string `json:"snapshotHandle"`
		ReadyToUse     bool   `json:"readyToUse"`
	} `json:"status"`
}

// Node returns the node that the content is assigned to, or "" if there is none.
func (c *Content) Node() string { return c.Labels[NodeLabel] }

// IsProtected reports whether the content has Finalizer.
func (c *Content) IsProtected() bool { return slices.Contains(c.Finalizers, Finalizer) }

// IsReleased reports whether the content is being deleted, and no VolumeSnapshot needs it any longer.
func (c *Content) IsReleased() bool {
	isUnbound := c.Spec.Source.SnapshotHandle != "" && c.Spec.Snapshot.UID == ""
	return c.DeletionTimestamp != nil && (isUnbound || metav1.HasAnnotation(c.ObjectMeta, ReleasedAnnotation))
}

// Decode converts an object from the dynamic client.
func Decode[Object Snapshot | Content](u *unstructured.Unstructured) (*Object, error) {
	object := new(Object)
	return object, runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, object)
}

// Get fetches one object.
func Get[Object Snapshot | Content](ctx context.Context, client dynamic.ResourceInterface, name string) (*Object, error) {
	u, err := client.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	return Decode[Object](u)
}
