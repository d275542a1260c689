package csi

import (
	"cmp"
	"context"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	"stowage/backends"
)

// Version 1.13 of the CSI specification replaced the volume condition in NodeGetVolumeStats with NodeGetVolumeHealth,
// and reserved these numbers. Kubelets built on earlier versions know only the condition, so encodeCondition writes it
// by hand.
const (
	volumeConditionCapability spec.NodeServiceCapability_RPC_Type = 4

	conditionField protowire.Number = 2
	abnormalField  protowire.Number = 1
	messageField   protowire.Number = 2
)

// mountStats is the output of the driver's stats. A figure that is not available is zero.
type mountStats struct {
	Name    string           `json:"name"`
	Total   int64            `json:"total"`
	Used    int64            `json:"used"`
	Free    int64            `json:"free"`
	Inodes  *backends.Inodes `json:"inodes"`
	Problem string           `json:"problem"`
}

func (s *Server) stats(ctx context.Context, id, path string) (mountStats, error) {
	if err := checkVolumeAt(id, path); err != nil {
		return mountStats{}, err
	}
	m, err := runDriver[mountStats](ctx, s, nil, "stats", "-o=json", "--", path)
	if err == nil && m.Name != id {
		err = status.Errorf(codes.NotFound, "%s holds volume %q, not %q", path, m.Name, id)
	}
	return m, err
}

// NodeGetVolumeStats runs the command stats, which asks only the kernel and never the storage.
func (s *Server) NodeGetVolumeStats(ctx context.Context, r *spec.NodeGetVolumeStatsRequest) (*spec.NodeGetVolumeStatsResponse, error) {
	m, err := s.stats(ctx, r.GetVolumeId(), r.GetVolumePath())
	if err != nil {
		return nil, err
	}
	// Always return a usage entry, even of zeros. Without one the kubelet does not read the condition.
	response := &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{{Unit: spec.VolumeUsage_BYTES, Total: m.Total, Used: m.Used, Available: m.Free}}}
	if i := m.Inodes; i != nil {
		response.Usage = append(response.Usage, &spec.VolumeUsage{Unit: spec.VolumeUsage_INODES, Total: i.Total, Used: i.Used, Available: i.Total - i.Used})
	}
	response.ProtoReflect().SetUnknown(encodeCondition(m.Problem))
	return response, nil
}

func encodeCondition(problem string) []byte {
	condition := protowire.AppendTag(nil, abnormalField, protowire.VarintType)
	condition = protowire.AppendVarint(condition, protowire.EncodeBool(problem != ""))
	condition = protowire.AppendTag(condition, messageField, protowire.BytesType)
	condition = protowire.AppendString(condition, cmp.Or(problem, "the volume works"))
	return protowire.AppendBytes(protowire.AppendTag(nil, conditionField, protowire.BytesType), condition)
}

// NodeGetVolumeHealth runs the command stats on the volume's mount. If it is not mounted, it checks that the storage
// has the volume.
func (s *Server) NodeGetVolumeHealth(ctx context.Context, r *spec.NodeGetVolumeHealthRequest) (*spec.NodeGetVolumeHealthResponse, error) {
	id, path := r.GetVolumeId(), cmp.Or(r.GetVolumePublishPath(), r.GetStagingTargetPath())
	if err := checkVolumeID(id); err != nil {
		return nil, err
	}
	health := &spec.VolumeHealth{VolumeId: id}
	report := func(reason, message string) {
		health.HealthStatuses = []*spec.VolumeHealth_VolumeHealthEntry{{Status: spec.VolumeHealthErrorType_INACCESSIBLE, Reason: reason, Message: message}}
	}
	var m mountStats
	var err error
	if path != "" {
		m, err = s.stats(ctx, id, path)
	}
	if path == "" || status.Code(err) == codes.NotFound {
		_, err = s.describe(ctx, id)
	}
	switch {
	case status.Code(err) == codes.Unavailable && ctx.Err() == nil:
		report("StorageUnavailable", status.Convert(err).Message())
	case err != nil:
		return nil, err
	case m.Problem != "":
		report("MountFailed", m.Problem)
	}
	return &spec.NodeGetVolumeHealthResponse{VolumeHealth: health}, nil
}
