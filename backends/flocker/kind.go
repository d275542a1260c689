// Package flocker is the backend for ClusterHQ's Flocker. Flocker's agents create, format and mount each dataset.
// Stowage chooses the node, and holds a lease while the volume is open.
package flocker

import (
	"errors"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/remote"
)

// Kind describes the backend.
func Kind() backends.Kind {
	return backends.Kind{
		Name: "flocker", Summary: "A Flocker dataset, which moves to the node that mounts it",
		Reach: backends.OneNode, EnforcesSize: true, FixedSize: true, New: newBackend,
		Options: backends.Options{
			{Name: "endpoint", Scope: backends.PoolScope, Locates: true, Required: true, Parse: parseEndpoint, Help: "The control service, with its port, which is usually 4523"},
			{Name: "caFile", Scope: backends.PoolScope, Default: "/etc/flocker/cluster.crt", Help: "A file with the cluster's certificate"},
			{Name: "certFile", Scope: backends.PoolScope, Default: "/etc/flocker/apiuser.crt", Help: "A file with an API user's certificate"},
			{Name: "keyFile", Scope: backends.PoolScope, Default: "/etc/flocker/apiuser.key", Help: "A file with its key"},
		},
	}
}

func parseEndpoint(text string) (string, error) {
	if strings.HasPrefix(strings.ToLower(text), "http://") {
		return "", errors.New("the control service knows us by a certificate, so it must be https")
	}
	return remote.ParseURL(text)
}
