package csi

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"stowage/backends"
)

// snapshot is the output of the driver's snapshot create, and one entry of its snapshot ls.
type snapshot struct {
	Name   string    `json:"name"`
	Volume string    `json:"volume"`
	Size   int64     `json:"size"`
	Taken  time.Time `json:"taken"`
}

// message converts a snapshot to CSI's type. It is always ready to use, since the driver shows a snapshot only once it
// is complete.
func (s snapshot) message() *spec.Snapshot {
	return &spec.Snapshot{SnapshotId: s.Name, SourceVolumeId: s.Volume, SizeBytes: s.Size, CreationTime: timestamppb.New(s.Taken), ReadyToUse: true}
}

func (s *Server) checkSnapshots() error {
	if !s.pool.Snapshots {
		return s.unsupported("take snapshots")
	}
	return nil
}

// CreateSnapshot runs the command snapshot create. A repeated request returns the existing snapshot.
func (s *Server) CreateSnapshot(ctx context.Context, r *spec.CreateSnapshotRequest) (*spec.CreateSnapshotResponse, error) {
	if err := cmp.Or(s.checkSnapshots(), checkGiven("the snapshot's name", r.GetName()), checkVolumeID(r.GetSourceVolumeId())); err != nil {
		return nil, err
	}
	for _, key := range slices.Sorted(maps.Keys(r.GetParameters())) {
		if !strings.HasPrefix(key, csiPrefix) {
			return nil, status.Errorf(codes.InvalidArgument, "a snapshot takes no parameters; remove %s from the VolumeSnapshotClass", backends.Quote(key))
		}
	}
	taken, err := runDriver[snapshot](ctx, s, nil, "snapshot", "create", "--reuse", "-o=json", "--", r.GetSourceVolumeId(), s.newSnapshotID(r.GetName()))
	if err != nil {
		return nil, err
	}
	return &spec.CreateSnapshotResponse{Snapshot: taken.message()}, nil
}

// DeleteSnapshot runs the command snapshot rm. A missing snapshot is success.
func (s *Server) DeleteSnapshot(ctx context.Context, r *spec.DeleteSnapshotRequest) (*spec.DeleteSnapshotResponse, error) {
	err := cmp.Or(s.checkSnapshots(), checkSnapshotID(r.GetSnapshotId()))
	if err == nil {
		err = s.call(ctx, nil, "snapshot", "rm", "-o=json", "--", r.GetSnapshotId())
	}
	if err := ignoreNotFound(err); err != nil {
		return nil, err
	}
	return &spec.DeleteSnapshotResponse{}, nil
}

// ListSnapshots runs the command snapshot ls.
func (s *Server) ListSnapshots(ctx context.Context, r *spec.ListSnapshotsRequest) (*spec.ListSnapshotsResponse, error) {
	if err := s.checkSnapshots(); err != nil {
		return nil, err
	}
	all, err := runDriver[[]snapshot](ctx, s, nil, "snapshot", "ls", "-o=json")
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(found snapshot) bool {
		return r.GetSnapshotId() != "" && found.Name != r.GetSnapshotId() || r.GetSourceVolumeId() != "" && found.Volume != r.GetSourceVolumeId()
	})
	page, next, err := pageOf(all, func(found snapshot) string { return found.Name }, r.GetStartingToken(), r.GetMaxEntries())
	if err != nil {
		return nil, err
	}
	response := &spec.ListSnapshotsResponse{NextToken: next}
	for _, found := range page {
		response.Entries = append(response.Entries, &spec.ListSnapshotsResponse_Entry{Snapshot: found.message()})
	}
	return response, nil
}

// GetSnapshot returns one snapshot by its ID.
func (s *Server) GetSnapshot(ctx context.Context, r *spec.GetSnapshotRequest) (*spec.GetSnapshotResponse, error) {
	if err := checkSnapshotID(r.GetSnapshotId()); err != nil {
		return nil, err
	}
	list, err := s.ListSnapshots(ctx, &spec.ListSnapshotsRequest{SnapshotId: r.GetSnapshotId()})
	if err != nil {
		return nil, err
	}
	if len(list.GetEntries()) == 0 {
		return nil, status.Errorf(codes.NotFound, "pool %q has no snapshot %q", s.pool.Name, r.GetSnapshotId())
	}
	return &spec.GetSnapshotResponse{Snapshot: list.GetEntries()[0].GetSnapshot()}, nil
}
