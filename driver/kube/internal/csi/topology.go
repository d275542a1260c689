package csi

import (
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stowage/driver/flex"
)

// The topology keys. A FlexVolume PV's node affinity uses the same labels.
const (
	hostnameLabel = "kubernetes.io/hostname"
	zoneLabel     = "topology.kubernetes.io/zone"
)

// topology returns this node's topology, or nil if every node can reach every volume.
func (s *Server) topology() *spec.Topology {
	if len(s.config.Topology) == 0 {
		return nil
	}
	return &spec.Topology{Segments: s.config.Topology}
}

// includesThisNode reports whether t matches this node. Keys that the node's topology lacks are ignored.
func (s *Server) includesThisNode(t *spec.Topology) bool {
	for key, value := range t.GetSegments() {
		if own, has := s.config.Topology[key]; has && own != value {
			return false
		}
	}
	return true
}

// place applies the topology requirement. It passes the zone of a new volume to the driver, and refuses a node-local
// volume that is required on another node.
func (s *Server) place(o options, wanted *spec.TopologyRequirement) error {
	requisite := wanted.GetRequisite()
	if s.isNodeLocal() && len(requisite) > 0 && !slices.ContainsFunc(requisite, s.includesThisNode) {
		return status.Errorf(codes.ResourceExhausted, "pool %q is node-local, and node %s is not among those asked for; ask the server on one of those", s.pool.Name, s.config.Node)
	}
	if choices := slices.Concat(wanted.GetPreferred(), requisite); len(choices) > 0 {
		o.setIfGiven(flex.ZoneKey, choices[0].GetSegments()[zoneLabel])
	}
	return nil
}

// accessibleFrom returns the topology of a volume. zone is empty for a volume that is in none.
func (s *Server) accessibleFrom(zone string) []*spec.Topology {
	switch {
	case s.isNodeLocal():
		return []*spec.Topology{s.topology()}
	case zone != "" && s.topology() != nil:
		return []*spec.Topology{{Segments: map[string]string{zoneLabel: zone}}}
	}
	return nil
}
