package csi

import (
	"cmp"
	"context"
	"slices"
	"strconv"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/internal/optionkey"
)

// defaultSize is the size of a new, empty volume whose request has no required size.
const defaultSize = backends.GiB

// CreateVolume runs the verb provision.
func (s *Server) CreateVolume(ctx context.Context, r *spec.CreateVolumeRequest) (*spec.CreateVolumeResponse, error) {
	if err := cmp.Or(checkGiven("the volume's name", r.GetName()), checkCapabilities(r.GetVolumeCapabilities()...), checkRange(r.GetCapacityRange())); err != nil {
		return nil, err
	}
	if len(r.GetMutableParameters()) > 0 {
		return nil, status.Error(codes.InvalidArgument, "a volume has no parameters that can change; remove volumeAttributesClassName")
	}
	id := s.newVolumeID(r.GetName())
	o := s.optionsFor(id, r.GetSecrets())
	err := cmp.Or(o.addSettings(r.GetParameters()), o.addCapabilities(r.GetVolumeCapabilities()), o.addSource(r.GetVolumeContentSource()),
		s.addSize(o, r), s.place(o, r.GetAccessibilityRequirements()))
	if err != nil {
		return nil, err
	}
	if claim := r.GetParameters()[csiPrefix+"pvc/name"]; claim != "" {
		o[flex.ClaimKey] = r.GetParameters()[csiPrefix+"pvc/namespace"] + "/" + claim
	}
	made, err := s.callForVolume(ctx, o, "provision", flex.StandardInput)
	if err != nil {
		return nil, err
	}
	if limit := r.GetCapacityRange().GetLimitBytes(); limit > 0 && made.Size > limit {
		// Do not delete it: this call may have found an existing volume with data, and cannot tell that from one it
		// created.
		return nil, status.Errorf(codes.AlreadyExists, "volume %q exists with %d bytes, more than the limit of %d; raise the limit, or remove the volume", id, made.Size, limit)
	}
	return &spec.CreateVolumeResponse{Volume: &spec.Volume{
		VolumeId: id, CapacityBytes: made.Size, ContentSource: r.GetVolumeContentSource(), AccessibleTopology: s.accessibleFrom(made.Topology[zoneLabel]),
	}}, nil
}

// callForVolume runs a verb whose reply describes the volume, and returns that description.
func (s *Server) callForVolume(ctx context.Context, o options, args ...string) (*flex.Volume, error) {
	reply, err := runDriver[flex.Reply](ctx, s, o, args...)
	if err == nil && reply.Volume == nil {
		err = status.Errorf(codes.Unavailable, "the driver's %s succeeded, but did not give the volume's size; try again", args[0])
	}
	return reply.Volume, err
}

// addCapabilities sets the options for a volume that supports all of the capabilities.
func (o options) addCapabilities(all []*spec.VolumeCapability) error {
	for _, c := range all {
		if (c.GetBlock() == nil) != (all[0].GetBlock() == nil) || c.GetMount().GetFsType() != all[0].GetMount().GetFsType() {
			return status.Error(codes.InvalidArgument, "a volume is either a raw device or one kind of filesystem, and the capabilities ask for several")
		}
		o.addCapability(c)
	}
	o[flex.ManyNodesKey] = strconv.FormatBool(slices.ContainsFunc(all, wantsManyNodes))
	if len(all) > 1 {
		delete(o, flex.SinglePodKey) // another of the access modes allows several pods
	}
	return nil
}

func (o options) addSource(source *spec.VolumeContentSource) error {
	switch {
	case source == nil:
		return nil
	case source.GetSnapshot() != nil:
		o["fromSnapshot"] = source.GetSnapshot().GetSnapshotId()
		return checkSnapshotID(o["fromSnapshot"])
	}
	o["fromVolume"] = source.GetVolume().GetVolumeId()
	return checkVolumeID(o["fromVolume"])
}

// addSize sets the new volume's size. For a clone with no required size it sets none, so that the clone has its
// source's.
func (s *Server) addSize(o options, r *spec.CreateVolumeRequest) error {
	size, limit := r.GetCapacityRange().GetRequiredBytes(), cmp.Or(r.GetCapacityRange().GetLimitBytes(), backends.MaxSize)
	if size == 0 && r.GetVolumeContentSource() != nil {
		return nil
	}
	size = cmp.Or(size, min(defaultSize, limit))
	least := size
	if s.pool.Block {
		// Round up to the filesystem's minimum size. Without an inode ratio this cannot fail.
		_, least, _ = backends.Spec{Size: size, Labels: backends.Labels{FSType: cmp.Or(o[optionkey.FSType], o[backends.FSTypeOption.Name])}}.Filesystem(backends.MiB)
	}
	if least > limit {
		return status.Errorf(codes.OutOfRange, "the volume would have at least %d bytes, more than the limit of %d; raise the limit", least, limit)
	}
	o["requestBytes"] = strconv.FormatInt(size, 10)
	return nil
}

func checkRange(r *spec.CapacityRange) error {
	switch required, limit := r.GetRequiredBytes(), r.GetLimitBytes(); {
	case required < 0 || limit < 0:
		return status.Error(codes.InvalidArgument, "a size cannot be negative")
	case required > backends.MaxSize:
		return status.Errorf(codes.OutOfRange, "%d bytes is more than any volume can have, which is %s", required, backends.FormatSize(backends.MaxSize))
	case limit > 0 && required > limit:
		return status.Errorf(codes.OutOfRange, "%d bytes are required, which is more than the limit of %d", required, limit)
	}
	return nil
}

// DeleteVolume runs the verb delete. A missing volume is success.
func (s *Server) DeleteVolume(ctx context.Context, r *spec.DeleteVolumeRequest) (*spec.DeleteVolumeResponse, error) {
	err := checkVolumeID(r.GetVolumeId())
	if err == nil {
		err = s.call(ctx, s.optionsFor(r.GetVolumeId(), r.GetSecrets()), "delete", flex.StandardInput)
	} else {
		err = ignoreNotFound(err)
	}
	if err != nil {
		return nil, err
	}
	return &spec.DeleteVolumeResponse{}, nil
}
