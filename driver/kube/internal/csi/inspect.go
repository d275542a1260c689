package csi

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/kube/internal/pvsource"
)

// volume is the output of the driver's describe, and one entry of its ls.
type volume struct {
	Name       string `json:"name"`
	Size       int64  `json:"size"`
	FSType     string `json:"fsType"`
	VolumeMode string `json:"volumeMode"`
	AttachedTo string `json:"attachedTo"`
}

func (s *Server) describe(ctx context.Context, id string) (volume, error) {
	return runDriver[volume](ctx, s, nil, "describe", "--quick", "-o=json", "--", id)
}

// ListVolumes runs the command ls, and leaves out inline volumes.
func (s *Server) ListVolumes(ctx context.Context, r *spec.ListVolumesRequest) (*spec.ListVolumesResponse, error) {
	all, err := runDriver[[]volume](ctx, s, nil, "ls", "--quick", "-o=json")
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(v volume) bool { return checkVolumeID(v.Name) != nil })
	page, next, err := pageOf(all, func(v volume) string { return v.Name }, r.GetStartingToken(), r.GetMaxEntries())
	if err != nil {
		return nil, err
	}
	response := &spec.ListVolumesResponse{NextToken: next}
	for _, v := range page {
		listed := &spec.Volume{VolumeId: v.Name, CapacityBytes: v.Size, AccessibleTopology: s.accessibleFrom("")}
		response.Entries = append(response.Entries, &spec.ListVolumesResponse_Entry{Volume: listed})
	}
	return response, nil
}

// pageOf returns one page of a list. The token holds the page's last ID, not an offset, so adding or removing items
// between pages neither skips nor repeats any.
func pageOf[Item any](all []Item, id func(Item) string, token string, size int32) (page []Item, next string, err error) {
	const prefix = "after:"
	last, isOurs := strings.CutPrefix(token, prefix)
	switch {
	case size < 0:
		return nil, "", status.Error(codes.InvalidArgument, "the number of entries cannot be negative")
	case token != "" && !isOurs:
		return nil, "", status.Errorf(codes.Aborted, "%s is not a token from this driver; list again from the start", backends.Quote(token))
	}
	page = slices.DeleteFunc(all, func(item Item) bool { return id(item) <= last })
	slices.SortFunc(page, func(a, b Item) int { return strings.Compare(id(a), id(b)) })
	if size > 0 && len(page) > int(size) {
		return page[:size], prefix + id(page[size-1]), nil
	}
	return page, "", nil
}

// ValidateVolumeCapabilities runs the command describe. It confirms only the capabilities, and not the parameters or
// the volume context.
func (s *Server) ValidateVolumeCapabilities(ctx context.Context, r *spec.ValidateVolumeCapabilitiesRequest) (*spec.ValidateVolumeCapabilitiesResponse, error) {
	if err := cmp.Or(checkCapabilities(r.GetVolumeCapabilities()...), checkVolumeID(r.GetVolumeId())); err != nil {
		return nil, err
	}
	v, err := s.describe(ctx, r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	for _, c := range r.GetVolumeCapabilities() {
		if reason := s.whyUnsupported(v, c); reason != "" {
			return &spec.ValidateVolumeCapabilitiesResponse{Message: reason}, nil
		}
	}
	return &spec.ValidateVolumeCapabilitiesResponse{Confirmed: &spec.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: r.GetVolumeCapabilities()}}, nil
}

// whyUnsupported returns the reason why the volume lacks a capability, or "" if it has it.
func (s *Server) whyUnsupported(v volume, c *spec.VolumeCapability) string {
	// A pre-provisioned volume has no labels, so its mode is whatever its PV says.
	isLabelled, isBlock := !strings.HasPrefix(v.Name, pvsource.ExistingPrefix), v.VolumeMode == flex.BlockMode
	switch fsType := c.GetMount().GetFsType(); {
	case c.GetBlock() != nil && (!s.pool.Block || isLabelled && !isBlock):
		return fmt.Sprintf("volume %q is a filesystem, not a raw device", v.Name)
	case c.GetBlock() == nil && isBlock:
		return fmt.Sprintf("volume %q is a raw device, not a filesystem", v.Name)
	case !s.supports(c):
		return fmt.Sprintf("volume %q serves one node at a time", v.Name)
	case fsType != "" && v.FSType != "" && fsType != v.FSType:
		return fmt.Sprintf("volume %q holds %s, not %s", v.Name, v.FSType, backends.Quote(fsType))
	}
	return ""
}

// GetCapacity runs the command df. It reports zero for capabilities or a topology that the pool cannot provide.
func (s *Server) GetCapacity(ctx context.Context, r *spec.GetCapacityRequest) (*spec.GetCapacityResponse, error) {
	if !s.pool.Measures {
		return nil, s.unsupported("measure its space")
	}
	isImpossible := slices.ContainsFunc(r.GetVolumeCapabilities(), func(c *spec.VolumeCapability) bool { return !s.supports(c) })
	if isImpossible || s.isNodeLocal() && !s.includesThisNode(r.GetAccessibleTopology()) {
		return &spec.GetCapacityResponse{}, nil
	}
	space, err := runDriver[struct{ Free, Largest int64 }](ctx, s, nil, "df", "-o=json")
	if err != nil {
		return nil, err
	}
	return &spec.GetCapacityResponse{AvailableCapacity: space.Free, MaximumVolumeSize: wrapperspb.Int64(space.Largest)}, nil
}
