package csi

import (
	"cmp"
	"context"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stowage/driver/flex"
	"stowage/driver/internal/optionkey"
)

// mountRequest is what NodeStageVolumeRequest and NodePublishVolumeRequest have in common.
type mountRequest interface {
	GetVolumeId() string
	GetVolumeCapability() *spec.VolumeCapability
	GetVolumeContext() map[string]string
	GetSecrets() map[string]string
}

func (s *Server) mountOptions(r mountRequest, readOnly bool) (options, error) {
	if r.GetVolumeContext()[csiPrefix+"ephemeral"] == "true" {
		return nil, status.Error(codes.InvalidArgument, "a pod cannot have an inline CSI volume of Stowage; use an ephemeral claim, or an inline flexVolume")
	}
	o := s.optionsFor(r.GetVolumeId(), r.GetSecrets())
	if err := cmp.Or(checkCapabilities(r.GetVolumeCapability()), checkVolumeID(r.GetVolumeId()), o.addSettings(r.GetVolumeContext())); err != nil {
		return nil, err
	}
	o.addCapability(r.GetVolumeCapability())
	if readOnly {
		o[optionkey.ReadWrite] = "ro"
	}
	return o, nil
}

// NodeStageVolume runs the verb mountdevice. A raw block volume has nothing to stage, and is opened when it is
// published.
func (s *Server) NodeStageVolume(ctx context.Context, r *spec.NodeStageVolumeRequest) (*spec.NodeStageVolumeResponse, error) {
	o, err := s.mountOptions(r, onlyReads(r.GetVolumeCapability()))
	if err := cmp.Or(checkPath("the staging path", r.GetStagingTargetPath()), err); err != nil {
		return nil, err
	}
	if r.GetVolumeCapability().GetBlock() == nil {
		delete(o, flex.SinglePodKey) // the staging mount belongs to no pod
		if err := s.call(ctx, o, "mountdevice", r.GetStagingTargetPath(), "", flex.StandardInput); err != nil {
			return nil, err
		}
	}
	return &spec.NodeStageVolumeResponse{}, nil
}

// NodeUnstageVolume runs the verb unmountdevice.
func (s *Server) NodeUnstageVolume(ctx context.Context, r *spec.NodeUnstageVolumeRequest) (*spec.NodeUnstageVolumeResponse, error) {
	if err := cmp.Or(checkGiven("the volume's ID", r.GetVolumeId()), checkPath("the staging path", r.GetStagingTargetPath())); err != nil {
		return nil, err
	}
	if err := s.call(ctx, nil, "unmountdevice", r.GetStagingTargetPath()); err != nil {
		return nil, err
	}
	return &spec.NodeUnstageVolumeResponse{}, nil
}

// NodePublishVolume runs the verb mount. The driver finds the volume by its name and does not bind the staging path, so
// a lost staging mount can never give a pod an empty directory.
func (s *Server) NodePublishVolume(ctx context.Context, r *spec.NodePublishVolumeRequest) (*spec.NodePublishVolumeResponse, error) {
	// As for a FlexVolume, the access mode does not make the mount read-only. The kubelet sends only a PV's first mode,
	// and another may allow writing.
	o, err := s.mountOptions(r, r.GetReadonly())
	if err := cmp.Or(checkPath("the target path", r.GetTargetPath()), err); err != nil {
		return nil, err
	}
	// These let the driver apply the same ownership and fsGroup rules as for a FlexVolume.
	o.setIfGiven(optionkey.PodNamespace, r.GetVolumeContext()[csiPrefix+"pod.namespace"])
	o.setIfGiven(optionkey.PodUID, r.GetVolumeContext()[csiPrefix+"pod.uid"])
	o.setIfGiven(optionkey.FSGroup, r.GetVolumeCapability().GetMount().GetVolumeMountGroup())
	if err := s.call(ctx, o, "mount", r.GetTargetPath(), flex.StandardInput); err != nil {
		return nil, err
	}
	return &spec.NodePublishVolumeResponse{}, nil
}

// NodeUnpublishVolume runs the verb unmount, and then removes the mount point.
func (s *Server) NodeUnpublishVolume(ctx context.Context, r *spec.NodeUnpublishVolumeRequest) (*spec.NodeUnpublishVolumeResponse, error) {
	if err := cmp.Or(checkGiven("the volume's ID", r.GetVolumeId()), checkPath("the target path", r.GetTargetPath())); err != nil {
		return nil, err
	}
	if err := s.call(ctx, nil, "unmount", r.GetTargetPath()); err != nil {
		return nil, err
	}
	if err := removeMountPoint(cmp.Or(s.config.Root, "/"), r.GetTargetPath()); err != nil {
		return nil, status.Errorf(codes.Internal, "the volume is unmounted, but %s stays: %v", r.GetTargetPath(), err)
	}
	return &spec.NodeUnpublishVolumeResponse{}, nil
}

func checkPath(what, path string) error {
	if path != "" && (path[0] != '/' || strings.ContainsRune(path, 0)) {
		return status.Errorf(codes.InvalidArgument, "%s must be an absolute path, and is %q", what, path)
	}
	return checkGiven(what, path)
}

// checkVolumeAt validates a request that names a path where the volume should already be mounted. An invalid path is
// NotFound, as the specification requires for any path that does not hold the volume.
func checkVolumeAt(id, path string) error {
	if err := cmp.Or(checkGiven("the volume's path", path), checkVolumeID(id)); err != nil {
		return err
	}
	if err := checkPath("the volume's path", path); err != nil {
		return status.Error(codes.NotFound, status.Convert(err).Message())
	}
	return nil
}
