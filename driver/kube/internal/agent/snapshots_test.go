package agent

import (
	"context"
	"fmt"
	"slices"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	"sigs.k8s.io/yaml"

	"stowage/backends"
	"stowage/driver/kube/internal/snapshotapi"
)

func (s *service) CreateSnapshot(_ context.Context, r *spec.CreateSnapshotRequest) (*spec.CreateSnapshotResponse, error) {
	if err := s.note("take", r.GetName(), r.GetSourceVolumeId()); err != nil {
		return nil, err
	}
	return &spec.CreateSnapshotResponse{Snapshot: &spec.Snapshot{SnapshotId: r.GetName(), SizeBytes: backends.MiB}}, nil
}

func (s *service) DeleteSnapshot(_ context.Context, r *spec.DeleteSnapshotRequest) (*spec.DeleteSnapshotResponse, error) {
	return &spec.DeleteSnapshotResponse{}, s.note("remove", r.GetSnapshotId())
}

func (s *service) ListSnapshots(_ context.Context, r *spec.ListSnapshotsRequest) (*spec.ListSnapshotsResponse, error) {
	list := &spec.ListSnapshotsResponse{}
	if slices.Contains(s.snapshots, r.GetSnapshotId()) {
		list.Entries = append(list.Entries, &spec.ListSnapshotsResponse_Entry{Snapshot: &spec.Snapshot{SnapshotId: r.GetSnapshotId()}})
	}
	return list, s.err
}

// Parts of a content.
const (
	protected = "finalizers: [" + snapshotapi.Finalizer + "], "
	here      = "labels: {" + snapshotapi.NodeLabel + ": node1}, "
	elsewhere = "labels: {" + snapshotapi.NodeLabel + ": node2}, "
	deleted   = "deletionTimestamp: '2020-01-01T00:00:00Z', "
	released  = deleted + "annotations: {" + snapshotapi.ReleasedAnnotation + ": 'yes'}, "
	ofVolume  = "source: {volumeHandle: data.p}, deletionPolicy: Delete"
	byHandle  = "source: {snapshotHandle: monday}, deletionPolicy: Delete"
	ready     = "snapshotHandle: monday, readyToUse: true"
)

// withContent has the content "c", and the VolumeSnapshots "mine", which that names, and "forged".
func withContent(t *testing.T, metadata, contentSpec, status string) (fixture, *service) {
	_, pv := boundCSI("8Mi", "node1")
	f, s := withCSI(t, backends.OwnNode, pv)
	s.snapshots = []string{"monday"}
	const snapshot = "kind: VolumeSnapshot, metadata: {name: %s, namespace: shop, uid: %[1]s}, status: {boundVolumeSnapshotContentName: c}"
	var objects []runtime.Object
	for _, text := range []string{
		fmt.Sprintf("kind: VolumeSnapshotContent, metadata: {%s name: c}, spec: {driver: p.stowage, volumeSnapshotRef: {namespace: shop, uid: mine}, %s}, status: {%s}", metadata, contentSpec, status),
		fmt.Sprintf(snapshot, "mine"), fmt.Sprintf(snapshot, "forged"),
	} {
		object := &unstructured.Unstructured{}
		require.NoError(t, yaml.Unmarshal([]byte("{apiVersion: snapshot.storage.k8s.io/v1, "+text+"}"), object))
		objects = append(objects, object)
	}
	f.Dynamic = dynamicfake.NewSimpleDynamicClient(runtime.NewScheme(), objects...)
	return f, s
}

func (f fixture) content() (*snapshotapi.Content, string) {
	u, err := f.Dynamic.Resource(snapshotapi.Contents).Get(f.t.Context(), "c", metav1.GetOptions{})
	require.NoError(f.t, err)
	c, err := snapshotapi.Decode[snapshotapi.Content](u)
	require.NoError(f.t, err)
	failure, _, _ := unstructured.NestedString(u.Object, "status", "error", "message")
	return c, failure
}

func TestAContentIsTakenAndRemovedAsTheSnapshotControllerExpects(t *testing.T) {
	for name, c := range map[string]struct {
		metadata, spec, status string
		asked, failure         string
		isReady, isFreed       bool
	}{
		"new":                        {metadata: protected + here, spec: ofVolume, asked: "[take shop.snapshot-mine data.p]", isReady: true},
		"not yet protected":          {metadata: here, spec: ofVolume, isFreed: true},
		"another node's":             {metadata: protected + elsewhere, spec: ofVolume},
		"given to no node":           {metadata: protected, spec: ofVolume, failure: snapshotapi.DistributedFlag},
		"taken once, and since lost": {metadata: protected + here, spec: ofVolume, status: "snapshotHandle: lost", failure: `no snapshot "lost"`},
		"named by its handle":        {metadata: protected, spec: byHandle, isReady: true},
		"another node's handle":      {metadata: protected, spec: "source: {snapshotHandle: other}"},
		"deleted, but still bound":   {metadata: protected + here + deleted, spec: ofVolume, status: ready, isReady: true},
		"released":                   {metadata: protected + here + released, spec: ofVolume, status: ready, asked: "[remove monday]", isReady: true, isFreed: true},
		"released while being taken": {metadata: protected + here + released, spec: ofVolume, asked: "[remove shop.snapshot-mine]", isFreed: true},
		"released before it's found": {metadata: protected + here + released, spec: byHandle, isFreed: true},
		"released on another node":   {metadata: protected + elsewhere + released, spec: ofVolume, status: ready, isReady: true},
		"retained":                   {metadata: protected + here + released, spec: "source: {volumeHandle: data.p}, deletionPolicy: Retain", status: ready, isReady: true, isFreed: true},
	} {
		t.Run(name, func(t *testing.T) {
			f, s := withContent(t, c.metadata, c.spec, c.status)
			for range 3 {
				if content, _ := f.content(); f.pendingContentWork(content) != "" {
					require.Equal(t, c.failure != "", f.syncContent(t.Context(), content) != nil)
				}
			}
			content, failure := f.content()
			require.Equal(t, "["+c.asked+"]", fmt.Sprint(s.asked))
			require.Contains(t, failure, c.failure)
			require.Equal(t, c.isReady, content.Status.ReadyToUse)
			require.Equal(t, c.isFreed, !content.IsProtected())
		})
	}
}

func TestAContentStaysUntilItsSnapshotIsGone(t *testing.T) {
	f, s := withContent(t, protected+here+released, ofVolume, ready)
	s.err = grpcstatus.Error(codes.Unavailable, "the disk is absent")
	content, _ := f.content()
	require.Error(t, f.syncContent(t.Context(), content))
	content, failure := f.content()
	require.True(t, content.IsProtected())
	require.Equal(t, "the disk is absent", failure)
}

func TestASnapshotThatWasJustRetainedIsNotRemoved(t *testing.T) {
	f, s := withContent(t, protected+here+released, "source: {volumeHandle: data.p}, deletionPolicy: Retain", ready)
	stale, _ := f.content()
	stale.Spec.DeletionPolicy = "Delete"
	require.NoError(t, f.syncContent(t.Context(), stale))
	require.Empty(t, s.asked)
}

func TestAClaimIsRestoredOnItsSnapshotsNodeAndOnlyFromItsOwn(t *testing.T) {
	restoring := func(name string) *corev1.PersistentVolumeClaim {
		claim := newClaim("restored", "8Mi")
		claim.Annotations = map[string]string{selectedNodeAnnotation: "node1"}
		claim.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new(snapshotapi.Group), Kind: "VolumeSnapshot", Name: name}
		return claim
	}
	f, _ := withContent(t, elsewhere, ofVolume, ready)
	require.False(t, f.ShouldProvision(t.Context(), restoring("mine")))

	f, _ = withContent(t, here, ofVolume, ready)
	require.True(t, f.ShouldProvision(t.Context(), restoring("mine")))
	_, _, err := f.provisionClaim(restoring("forged"))
	require.ErrorContains(t, err, "not ready to use")
	_, _, err = f.provisionClaim(restoring("mine"))
	require.NoError(t, err)
	require.Len(t, f.calls(), 1)
	require.Contains(t, f.calls()[0], `"fromSnapshot":"monday"`)
}
