package csi

import (
	"cmp"
	"context"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stowage/backends"
	"stowage/driver/flex"
)

// ControllerPublishVolume runs the verb attach. It is only for a pool with `attach: controller`; other pools attach
// when they mount.
func (s *Server) ControllerPublishVolume(ctx context.Context, r *spec.ControllerPublishVolumeRequest) (*spec.ControllerPublishVolumeResponse, error) {
	if !s.driver.Attach {
		return nil, s.unsupported("attach from a controller")
	}
	if err := cmp.Or(checkGiven("the node's ID", r.GetNodeId()), checkCapabilities(r.GetVolumeCapability()), checkVolumeID(r.GetVolumeId())); err != nil {
		return nil, err
	}
	if s.isNodeLocal() && r.GetNodeId() != s.config.Node {
		return nil, status.Errorf(codes.NotFound, "pool %q is local to node %s, and has no node %s", s.pool.Name, s.config.Node, backends.Quote(r.GetNodeId()))
	}
	if err := s.call(ctx, s.optionsFor(r.GetVolumeId(), r.GetSecrets()), "attach", flex.StandardInput, r.GetNodeId()); err != nil {
		return nil, err
	}
	return &spec.ControllerPublishVolumeResponse{}, nil
}

// ControllerUnpublishVolume runs the verb detach. If the request names no node, it first asks the driver where the
// volume is attached.
func (s *Server) ControllerUnpublishVolume(ctx context.Context, r *spec.ControllerUnpublishVolumeRequest) (*spec.ControllerUnpublishVolumeResponse, error) {
	if !s.driver.Attach {
		return nil, s.unsupported("attach from a controller")
	}
	node, err := r.GetNodeId(), checkVolumeID(r.GetVolumeId())
	if err == nil && node == "" {
		var v volume
		v, err = s.describe(ctx, r.GetVolumeId())
		node = v.AttachedTo
	}
	if err == nil && node != "" {
		err = s.call(ctx, nil, "detach", r.GetVolumeId(), node)
	}
	if err := ignoreNotFound(err); err != nil {
		return nil, err
	}
	return &spec.ControllerUnpublishVolumeResponse{}, nil
}
