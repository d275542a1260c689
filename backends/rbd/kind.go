package rbd

import (
	"slices"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/cephconn"
	"stowage/backends/internal/clientoption"
)

// defaultFeatures are those that every kernel can map.
const defaultFeatures = "layering"

var imageName = backends.Word("-_.")

// Kind describes the backend.
func Kind() backends.Kind {
	mapOption := clientoption.Named("ms_mode", "rxbounce", "noshare", "queue_depth", "alloc_size", "notrim", "read_from_replica", "crush_location", "compression_hint")
	return backends.Kind{
		Name:         "rbd",
		Summary:      "A Ceph RBD image, on one node at a time",
		Reach:        backends.OneNode,
		NeedsNetwork: true,
		Block:        true, EnforcesSize: true,
		Options: backends.Options{
			cephconn.MonitorsOption(),
			{Name: "pool", Scope: backends.PoolScope, Locates: true, Default: "rbd", Parse: imageName, Help: "The Ceph pool"},
			cephconn.UserOption("the profile rbd"),
			cephconn.KeyFileOption(),
			{Name: "mapper", Scope: backends.PoolScope, Default: "kernel", Parse: backends.OneOf("kernel", "nbd", "fuse"), Help: "What makes the device: kernel, nbd or fuse"},
			{Name: "mapOptions", Scope: backends.PoolScope, List: true, Parse: mapOption, Help: "Options of the kernel's client, such as ms_mode=secure"},
			{Name: "imageFeatures", Scope: backends.ClassScope, Default: defaultFeatures, Parse: parseFeatures, Help: "A new image's features, separated by commas"},
			backends.FSTypeOption,
			backends.BytesPerInodeOption,
			backends.ModeOption,

			backends.InTree("monitors", "Accepted if one of them is in the setting monitors", checkMonitors),
			backends.SameAs("pool", "pool"),
			backends.SameAs("userId", "user"),
			backends.InTree("adminId", "Accepted if it is admin or the setting user, who also makes the images", checkAdmin),
			backends.ReplacedBy("adminSecretName", "keyFile"),
			backends.ReplacedBy("adminSecretNamespace", "keyFile"),
			backends.ReplacedBy("userSecretName", "keyFile"),
			backends.ReplacedBy("userSecretNamespace", "keyFile"),
			backends.ReplacedBy("keyring", "keyFile"),
			backends.Refused("imageFormat", "format 1 has neither metadata for the volume's labels nor clones; use 2", "2"),
		},
		New: func(c backends.Config) (backends.Backend, error) {
			b := backend{Config: c, states: cephconn.NewStates(c)}
			if c.Settings["mapOptions"] != "" && !b.mapsInKernel() {
				return nil, backends.ErrInvalid.Errorf("mapOptions is only for the mapper kernel, and %s would ignore it; remove one of the two from pool.yaml", c.Settings["mapper"])
			}
			return b, nil
		},
	}
}

func (b backend) mapsInKernel() bool { return b.Settings["mapper"] == "kernel" }

func parseFeatures(text string) (_ string, err error) {
	features := strings.Split(text, ",")
	known := backends.OneOf("layering", "exclusive-lock", "object-map", "fast-diff", "deep-flatten", "journaling")
	for i := range features {
		if features[i], err = known(strings.TrimSpace(features[i])); err != nil {
			return "", err
		}
	}
	return strings.Join(features, ","), nil
}

// checkMonitors accepts a StorageClass that has at least one monitor in common
// with the pool, since a cluster's monitors change over the years.
func checkMonitors(value string, settings backends.Values) error {
	ours := monitorHosts(settings["monitors"])
	if slices.ContainsFunc(monitorHosts(value), func(host string) bool { return slices.Contains(ours, host) }) {
		return nil
	}
	return backends.Disagrees(value, "monitors", settings)
}

// monitorHosts splits a list of monitors and drops the default ports, so that HOST and HOST:6789 compare equal.
func monitorHosts(list string) (hosts []string) {
	for monitor := range strings.SplitSeq(list, ",") {
		monitor = strings.ToLower(strings.TrimSpace(monitor))
		hosts = append(hosts, strings.TrimSuffix(strings.TrimSuffix(monitor, ":6789"), ":3300"))
	}
	return hosts
}

// checkAdmin accepts the pool's user. It also accepts admin, which was the
// in-tree plugin's default and so says no more than a missing adminId does.
func checkAdmin(value string, settings backends.Values) error {
	if user, _ := cephconn.ParseUser(value); user == cephconn.DefaultUser || user == settings["user"] {
		return nil
	}
	return backends.Disagrees(value, "user", settings)
}
