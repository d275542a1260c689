// Package portworx serves volumes of Portworx, or of another server of the
// openstorage REST API, which attaches and mounts them on this node.
package portworx

import (
	"errors"
	"net/url"
	"slices"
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
		KeepsLabels:  true,
		Options: slices.Concat(backends.Options{
			{Name: "endpoint", Scope: backends.PoolScope, Locates: true, Default: "http://127.0.0.1:9001", Parse: parseEndpoint, Help: "The REST API of this node's own server"},
			{Name: "tokenFile", Scope: backends.PoolScope, Help: "A file with a JWT; a relative path is in the pool's credentials"},
			{Name: "caFile", Scope: backends.PoolScope, Help: "A file with the authority of an https endpoint, in place of the system's"},
			backends.FSTypeOption,
			backends.ModeOption,
		}, specOptions(), inTreeOptions()),
		New: newBackend,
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
		u.Host = strings.TrimSuffix(u.Host, ":") + ":9001"
	}
	return u.String(), nil
}
