// Package portworx serves volumes of Portworx, or of another server of the
// openstorage REST API, which attaches and mounts them on this node.
package portworx

import (
	"errors"
	"net/url"
	"strings"

	"stowage/backends"
)

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name:         "portworx",
		Summary:      "A Portworx volume: on one node at a time or, if shared, on many",
		Reach:        backends.ManyNodes,
		EnforcesSize: true,
		Options: append(backends.Options{
			{Name: "endpoint", Scope: backends.PoolScope, Locates: true, Default: "http://127.0.0.1:9001", Parse: parseEndpoint, Help: "The REST API of this node's own server"},
			{Name: "tokenFile", Scope: backends.PoolScope, Help: "A file with a JWT; a relative path is in the pool's credentials"},
			{Name: "caFile", Scope: backends.PoolScope, Help: "A file with the authority of an https endpoint, in place of the system's"},
			backends.FSTypeOption,
			backends.ModeOption,
		}, specOptions()...),
		New: newBackend,
	}
}

// specOptions go to openstorage's own parser. They are listed here because it
// would turn a misspelt key into a label, and a malformed number into zero.
func specOptions() backends.Options {
	option := func(name string, parse func(string) (string, error), help string) backends.Option {
		return backends.Option{Name: name, Scope: backends.ClassScope, Parse: parse, Help: help}
	}
	priority := backends.OneOf("low", "medium", "high")
	return backends.Options{
		option("fs", backends.FSTypeOption.Parse, "Another name for fsType"),
		option("repl", backends.Between(1, 3), "The number of replicas"),
		option("shared", backends.ParseBool, "Let many nodes mount it at once"),
		option("sharedv4", backends.ParseBool, "The same, over NFS"),
		option("io_priority", priority, "low, medium or high"),
		option("priority_io", priority, "Another name for io_priority"),
		option("io_profile", nil, "Such as db or sequential"),
		option("block_size", nil, "Such as 4k"),
		option("queue_depth", backends.Between(1, 256), "The device's queue depth"),
		option("aggregation_level", backends.OneOf("auto", "0", "1", "2", "3"), "The number of replica sets to stripe across, or auto"),
		option("snap_interval", backends.Between(0, 1<<20), "Minutes between snapshots"),
		option("snap_schedule", nil, "A schedule of snapshots"),
		option("journal", backends.ParseBool, "Use the journal device"),
		option("nodiscard", backends.ParseBool, "Ignore discards"),
		option("secure", backends.ParseBool, "Encrypt it with the cluster's key"),
		option("sticky", backends.ParseBool, "Have the server refuse to delete it"),
		option("nodes", nil, "The nodes for its replicas"),
		option("zones", nil, "The zones for its replicas"),
		option("racks", nil, "The racks for its replicas"),
		option("group", nil, "A group whose volumes are kept apart"),
		option("fg", backends.ParseBool, "Enforce the group"),
		option("labels", nil, "More labels, as KEY=VALUE with commas between"),
	}
}

func parseEndpoint(text string) (string, error) {
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.User != nil {
		return "", errors.New("it must be HOST:PORT, or an http or https URL with no password")
	}
	if u.Port() == "" {
		u.Host += ":9001"
	}
	return u.String(), nil
}
