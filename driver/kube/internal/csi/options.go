package csi

import (
	"cmp"
	"encoding/base64"
	"maps"
	"slices"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"stowage/backends"
	"stowage/driver/flex"
	"stowage/driver/internal/optionkey"
	"stowage/driver/kube/internal/pvsource"
)

// The kubelet and external-provisioner add keys with these prefixes to a volume's context and parameters.
const (
	csiPrefix         = "csi.storage.k8s.io/"
	provisionerPrefix = "storage.kubernetes.io/"
)

// requestOptions are the driver's options that identify a volume or give its size, source or mode. A CSI request has
// fields for those, so they are refused as parameters and attributes. A size attribute, for example, would let a mount
// create an empty volume in place of a missing one.
var requestOptions = append(optionkey.Creation(), "existing", "ephemeral", flex.VolumeModeKey)

// options is the JSON argument of a verb.
type options map[string]string

// optionsFor returns the options that identify a volume and carry its secrets. The ID must already be validated.
func (s *Server) optionsFor(id string, secrets map[string]string) options {
	o := options{flex.NameKey: id}
	if existing, isExisting := strings.CutPrefix(id, pvsource.ExistingPrefix); isExisting {
		// The driver also needs a PV's name. The request has none, so derive one from the ID.
		o[flex.NameKey], o["existing"] = s.newVolumeID(id), existing
	}
	for key, value := range secrets {
		o[optionkey.SecretPrefix+key] = base64.StdEncoding.EncodeToString([]byte(value))
	}
	return o
}

func (o options) setIfGiven(key, value string) {
	if value != "" {
		o[key] = value
	}
}

func (o options) hasSecrets() bool {
	for key := range o {
		if strings.HasPrefix(key, optionkey.SecretPrefix) {
			return true
		}
	}
	return false
}

// addSettings adds a class's parameters or a PV's attributes. The driver validates their values.
func (o options) addSettings(settings map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		common, _ := flex.CommonOptions().Find(key) // a key that is not found is left to the backend
		switch {
		case strings.HasPrefix(key, csiPrefix), strings.HasPrefix(key, provisionerPrefix):
		case strings.HasPrefix(key, optionkey.KubernetesPrefix), slices.Contains(requestOptions, common.Name):
			return status.Errorf(codes.InvalidArgument, "%s comes from the claim or the volume's handle, and cannot be a parameter or an attribute; remove it", backends.Quote(key))
		default:
			o.setIfGiven(cmp.Or(common.Name, key), settings[key])
		}
	}
	return nil
}

// addCapability sets the volume mode, the filesystem type and the mount flags.
func (o options) addCapability(c *spec.VolumeCapability) {
	if c.GetBlock() != nil {
		o[flex.VolumeModeKey] = flex.BlockMode
	}
	o.setIfGiven(optionkey.FSType, c.GetMount().GetFsType())
	o.setIfGiven(flex.MountOptionsKey, strings.Trim(o[flex.MountOptionsKey]+","+strings.Join(c.GetMount().GetMountFlags(), ","), ","))
	if c.GetAccessMode().GetMode() == spec.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER {
		o[flex.SinglePodKey] = "true"
	}
}

func checkCapabilities(capabilities ...*spec.VolumeCapability) error {
	if len(capabilities) == 0 {
		return missing("the volume's capability")
	}
	for _, c := range capabilities {
		switch {
		case c == nil:
			return missing("the volume's capability")
		case c.GetAccessType() == nil:
			return missing("the capability's access type, block or mount,")
		case c.GetAccessMode().GetMode() == spec.VolumeCapability_AccessMode_UNKNOWN:
			return missing("the capability's access mode")
		}
	}
	return nil
}

func wantsManyNodes(c *spec.VolumeCapability) bool {
	return slices.Contains([]spec.VolumeCapability_AccessMode_Mode{
		spec.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
		spec.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER,
		spec.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER,
	}, c.GetAccessMode().GetMode())
}

func onlyReads(c *spec.VolumeCapability) bool {
	mode := c.GetAccessMode().GetMode()
	return mode == spec.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY || mode == spec.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
}

// supports reports whether any volume of the pool could have the capability.
func (s *Server) supports(c *spec.VolumeCapability) bool {
	return (c.GetBlock() == nil || s.pool.Block) && (!wantsManyNodes(c) || s.pool.Reach == backends.ManyNodes)
}
