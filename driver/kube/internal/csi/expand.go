package csi

import (
	"cmp"
	"context"
	"strconv"

	spec "github.com/container-storage-interface/spec/lib/go/csi"

	"stowage/backends"
	"stowage/driver/flex"
)

// ControllerExpandVolume is the verb expandvolume, which grows only the storage.
func (s *Server) ControllerExpandVolume(ctx context.Context, r *spec.ControllerExpandVolumeRequest) (*spec.ControllerExpandVolumeResponse, error) {
	size := sizeIn(r.GetCapacityRange())
	if err := cmp.Or(s.checkGrows(), checkRange(r.GetCapacityRange()), checkVolumeID(r.GetVolumeId())); err != nil {
		return nil, err
	}
	if size == 0 {
		return nil, missing("the new size")
	}
	o := s.growthOptions(r.GetVolumeId(), r.GetSecrets(), r.GetVolumeCapability())
	grown, err := s.askVolume(ctx, o, "expandvolume", flex.StandardInput, "", sizeArgument(size), "")
	if err != nil {
		return nil, err
	}
	return &spec.ControllerExpandVolumeResponse{CapacityBytes: grown.Size, NodeExpansionRequired: s.pool.Block}, nil
}

// NodeExpandVolume is the verb expandfs, which also grows the storage if need be. Given no size, it first asks for the storage's.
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
	o := s.growthOptions(r.GetVolumeId(), r.GetSecrets(), r.GetVolumeCapability())
	if err := s.call(ctx, o, "expandfs", flex.StandardInput, "", r.GetVolumePath(), sizeArgument(size), ""); err != nil {
		return nil, err
	}
	return &spec.NodeExpandVolumeResponse{}, nil
}

func (s *Server) checkGrows() error {
	if !s.pool.Grows {
		return s.unable("grow volumes")
	}
	return nil
}

// growthOptions has the volume's mode, of which existing storage keeps no label.
func (s *Server) growthOptions(id string, secrets map[string]string, c *spec.VolumeCapability) options {
	o := s.optionsFor(id, secrets)
	if c.GetBlock() != nil {
		o[flex.VolumeModeKey] = flex.BlockMode
	}
	return o
}

func sizeIn(r *spec.CapacityRange) int64 { return cmp.Or(r.GetRequiredBytes(), r.GetLimitBytes()) }

// sizeArgument is at least 1Mi, below which the driver takes a bare number for one whose unit was forgotten.
func sizeArgument(size int64) string { return strconv.FormatInt(max(size, backends.MiB), 10) }
