package csi

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/kube/internal/pvsource"
)

// A volume's CSI ID is the driver's name for it, so that a FlexVolume PV and a CSI PV can refer to the same volume. A
// snapshot's ID is also its name.
const (
	// maxIDLength is the CSI specification's limit on the length of a string.
	maxIDLength = 128
)

// newVolumeID returns the ID for a new volume. It contains a dot, because any pod could mount a name without one as an
// inline volume.
func (s *Server) newVolumeID(name string) string { return s.newID(name, "."+s.pool.Name) }

func (s *Server) newSnapshotID(name string) string { return s.newID(name, "") }

// newID appends suffix to name. A name that CSI allows but the driver does not, or that is too long, is first replaced
// by its key, which is a hash.
func (s *Server) newID(name, suffix string) string {
	if engine.CheckName(name) != nil || len(name+suffix) > maxIDLength {
		name = backends.Key(s.pool.Name, name)
	}
	return name + suffix
}

// checkVolumeID validates a volume ID. The name of an inline volume is NotFound, since those are private to their
// namespace.
func checkVolumeID(id string) error {
	if existing, isExisting := strings.CutPrefix(id, pvsource.ExistingPrefix); isExisting && existing != "" && !strings.ContainsRune(id, 0) {
		return nil // the backend validates the rest
	}
	return checkID("volume", id)
}

func checkSnapshotID(id string) error { return checkID("snapshot", id) }

func checkID(kind, id string) error {
	if id == "" {
		return missing("the " + kind + "'s ID")
	}
	if err := engine.CheckName(id); err != nil {
		return status.Errorf(codes.NotFound, "no %s can have that ID: %v", kind, err)
	}
	return nil
}

func missing(what string) error { return status.Errorf(codes.InvalidArgument, "%s is missing", what) }

func checkGiven(what, value string) error {
	if value == "" {
		return missing(what)
	}
	return nil
}
