//go:build !lite

package remote

import (
	"crypto/tls"
	"net/http"

	"stowage/backends/internal/nodestate"
)

// DirectTransport is [Transport] for a service on the node itself. It ignores any proxy that the environment names.
func DirectTransport(pool nodestate.Store) (http.RoundTripper, error) {
	roots, err := RootCAs(pool)
	config := &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}
	return retryTransport{&http.Transport{TLSClientConfig: config, DisableKeepAlives: true}, isThrottled}, err
}
