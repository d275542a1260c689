package csi

import (
	"cmp"
	"context"
	"strconv"

	spec "github.com/container-storage-interface/spec/lib/go/csi"

	"stowage/backends"
	"stowage/driver/flex"
)

// ControllerExpandVolume runs the verb expandvolume, which grows the storage but not the filesystem.
func (s *Server) ControllerExpandVolume(ctx context.Context, r *spec.ControllerExpandVolumeRequest) (*spec.ControllerExpandVolumeResponse, error) {
	size := sizeIn(r.GetCapacityRange())
	if err := cmp.Or(s.checkGrows(), checkRange(r.GetCapacityRange()), checkVolumeID(r.GetVolumeId())); err != nil {
		return nil, err
	}
	if size == 0 {
		return nil, missing("the new size")
	}
	o := s.expandOptions(r.GetVolumeId(), r.GetSecrets(), r.GetVolumeCapability())
	grown, err := s.callForVolume(ctx, o, "expandvolume", flex.StandardInput, "", sizeArgument(size), "")
	if err != nil {
		return nil, err
	}
	return &spec.ControllerExpandVolumeResponse{CapacityBytes: grown.Size, NodeExpansionRequired: s.pool.Block}, nil
}

// NodeExpandVolume runs the verb expandfs, which also grows the storage if necessary. If the request has no size, it
// uses the storage's current size.
func (s *Server) NodeExpandVolume(ctx context.Context, r *spec.NodeExpandVolumeRequest) (*spec.NodeExpandVolumeResponse, error) {
	if err := cmp.Or(s.checkGrows(), checkRange(r.GetCapacityRange()), checkVolumeAt(r.GetVolumeId(), r.GetVolumePath())); err != nil {
		return nil, err
	}
	size := sizeIn(r.GetCapacityRange())
	if size == 0 {
		v, err := s.describe(ctx, r.GetVolumeId())
		if err != nil {
			return nil, err
		}
		size = v.Size
	}
	o := s.expandOptions(r.GetVolumeId(), r.GetSecrets(), r.GetVolumeCapability())
	if err := s.call(ctx, o, "expandfs", flex.StandardInput, "", r.GetVolumePath(), sizeArgument(size), ""); err != nil {
		return nil, err
	}
	return &spec.NodeExpandVolumeResponse{}, nil
}

func (s *Server) checkGrows() error {
	if !s.pool.Grows {
		return s.unsupported("grow volumes")
	}
	return nil
}

// expandOptions returns the options for an expansion. They include the volume mode, because a pre-provisioned volume
// has no label that records it.
func (s *Server) expandOptions(id string, secrets map[string]string, c *spec.VolumeCapability) options {
	o := s.optionsFor(id, secrets)
	if c.GetBlock() != nil {
		o[flex.VolumeModeKey] = flex.BlockMode
	}
	return o
}

func sizeIn(r *spec.CapacityRange) int64 { return cmp.Or(r.GetRequiredBytes(), r.GetLimitBytes()) }

// sizeArgument formats a size for the driver. It raises it to at least 1Mi, because the driver refuses a smaller bare
// number as a forgotten unit.
func sizeArgument(size int64) string { return strconv.FormatInt(max(size, backends.MiB), 10) }
