package csi

import (
	"context"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"stowage/backends"
	"stowage/driver/internal/commandline"
	"stowage/driver/pool"
)

// GetPluginInfo returns the name and version of the pool's CSI driver.
func (s *Server) GetPluginInfo(context.Context, *spec.GetPluginInfoRequest) (*spec.GetPluginInfoResponse, error) {
	return &spec.GetPluginInfoResponse{Name: pool.CSIDriver(s.pool.Name), VendorVersion: commandline.Version}, nil
}

// Probe checks that the driver runs and can read its pool's file. It does not contact the storage, since restarting
// this server would not bring that back.
func (s *Server) Probe(ctx context.Context, _ *spec.ProbeRequest) (*spec.ProbeResponse, error) {
	if err := s.call(ctx, nil, "init"); err != nil {
		return nil, status.Error(codes.FailedPrecondition, status.Convert(err).Message())
	}
	return &spec.ProbeResponse{Ready: wrapperspb.Bool(true)}, nil
}

// GetPluginCapabilities advertises topology if some nodes cannot reach a volume, and online expansion if the backend
// can grow one.
func (s *Server) GetPluginCapabilities(context.Context, *spec.GetPluginCapabilitiesRequest) (*spec.GetPluginCapabilitiesResponse, error) {
	service := func(kind spec.PluginCapability_Service_Type) *spec.PluginCapability {
		return &spec.PluginCapability{Type: &spec.PluginCapability_Service_{Service: &spec.PluginCapability_Service{Type: kind}}}
	}
	all := []*spec.PluginCapability{service(spec.PluginCapability_Service_CONTROLLER_SERVICE)}
	if s.topology() != nil {
		all = append(all, service(spec.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS))
	}
	if s.pool.Grows {
		online := &spec.PluginCapability_VolumeExpansion{Type: spec.PluginCapability_VolumeExpansion_ONLINE}
		all = append(all, &spec.PluginCapability{Type: &spec.PluginCapability_VolumeExpansion_{VolumeExpansion: online}})
	}
	return &spec.GetPluginCapabilitiesResponse{Capabilities: all}, nil
}

// ControllerGetCapabilities advertises the Controller calls that the pool's backend supports.
func (s *Server) ControllerGetCapabilities(context.Context, *spec.ControllerGetCapabilitiesRequest) (*spec.ControllerGetCapabilitiesResponse, error) {
	response := &spec.ControllerGetCapabilitiesResponse{}
	offer := func(can bool, kinds ...spec.ControllerServiceCapability_RPC_Type) {
		for _, kind := range kinds {
			if can {
				rpc := &spec.ControllerServiceCapability_Rpc{Rpc: &spec.ControllerServiceCapability_RPC{Type: kind}}
				response.Capabilities = append(response.Capabilities, &spec.ControllerServiceCapability{Type: rpc})
			}
		}
	}
	offer(true, spec.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME, spec.ControllerServiceCapability_RPC_LIST_VOLUMES,
		spec.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
	offer(s.driver.Attach, spec.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME)
	offer(s.pool.Measures, spec.ControllerServiceCapability_RPC_GET_CAPACITY)
	offer(s.pool.Grows, spec.ControllerServiceCapability_RPC_EXPAND_VOLUME)
	offer(s.pool.Snapshots, spec.ControllerServiceCapability_RPC_CLONE_VOLUME, spec.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		spec.ControllerServiceCapability_RPC_LIST_SNAPSHOTS, spec.ControllerServiceCapability_RPC_GET_SNAPSHOT)
	return response, nil
}

// NodeGetCapabilities advertises the Node calls that the pool's backend supports.
func (s *Server) NodeGetCapabilities(context.Context, *spec.NodeGetCapabilitiesRequest) (*spec.NodeGetCapabilitiesResponse, error) {
	response := &spec.NodeGetCapabilitiesResponse{}
	offer := func(can bool, kinds ...spec.NodeServiceCapability_RPC_Type) {
		for _, kind := range kinds {
			if can {
				rpc := &spec.NodeServiceCapability_Rpc{Rpc: &spec.NodeServiceCapability_RPC{Type: kind}}
				response.Capabilities = append(response.Capabilities, &spec.NodeServiceCapability{Type: rpc})
			}
		}
	}
	offer(true, spec.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME, spec.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		spec.NodeServiceCapability_RPC_GET_VOLUME_HEALTH)
	offer(s.driver.SupportsMetrics, spec.NodeServiceCapability_RPC_GET_VOLUME_STATS, volumeConditionCapability)
	offer(s.pool.Grows, spec.NodeServiceCapability_RPC_EXPAND_VOLUME)
	// VOLUME_MOUNT_GROUP makes the kubelet pass a pod's fsGroup to the driver, instead of changing the files' group
	// itself.
	offer(!s.driver.FSGroup, spec.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP)
	return response, nil
}

// NodeGetInfo returns this node's name and topology.
func (s *Server) NodeGetInfo(context.Context, *spec.NodeGetInfoRequest) (*spec.NodeGetInfoResponse, error) {
	return &spec.NodeGetInfoResponse{NodeId: s.config.Node, AccessibleTopology: s.topology()}, nil
}

func (s *Server) isNodeLocal() bool { return s.pool.Reach == backends.OwnNode }

// unsupported returns the error for a call that the pool does not advertise.
func (s *Server) unsupported(action string) error {
	return status.Errorf(codes.Unimplemented, "pool %q cannot %s", s.pool.Name, action)
}
