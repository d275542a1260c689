package csi

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stowage/backends"
	"stowage/driver/engine"
)

// A volume's ID is the driver's name for it, so that a FlexVolume PV and a CSI PV reach
// the same volume. A snapshot's ID is its name too.
const (
	// existingPrefix starts the ID of storage that Stowage did not create.
	existingPrefix = "existing:"

	// maxIDLength is the specification's limit on a string.
	maxIDLength = 128
)

// newVolumeID has a dot, without which any pod could ask for the volume as an inline one.
func (s *Server) newVolumeID(name string) string { return s.newID(name, "."+s.pool.Name) }

func (s *Server) newSnapshotID(name string) string { return s.newID(name, "") }

// newID takes a digest of a name that the specification allows, and the driver does not.
func (s *Server) newID(name, suffix string) string {
	if engine.CheckName(name) != nil || len(name+suffix) > maxIDLength {
		name = backends.Key(s.pool.Name, name)
	}
	return name + suffix
}

// checkVolumeID finds no inline volume, since those are private to their namespace.
func checkVolumeID(id string) error {
	if existing, isExisting := strings.CutPrefix(id, existingPrefix); isExisting && existing != "" && !strings.ContainsRune(id, 0) {
		return nil // the backend checks it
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
